"""`baton chat` and `baton status`."""

import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from baton.proto.errors import SetupError
from tests.support.scripted import baton, text


def said(body):
    return [message["content"] for message in body["messages"]]


def test_chat_says_what_the_openai_client_gets(tiny_cluster):
    asked = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 9}
    answer = tiny_cluster.openai.chat.completions.create(model=tiny_cluster.model, **asked)
    result = baton("chat", tiny_cluster.url, "--temperature", 0, "--max-tokens", 9, stdin="Hello\n")
    expected = answer.choices[0].message.content
    assert [*filter(str.isprintable, result.stdout)] == [*filter(str.isprintable, expected)] != []


def test_chat_keeps_its_history_until_told(scripted):
    scripted.script = lambda body: [text("o\x1b"), text("k", "stop")]
    lines = "\ufeffa\r\n\r\nb\n/new\nc"
    assert baton("chat", scripted.url, "--system-prompt", "s", stdin=lines).stdout == "ok\n" * 3
    assert [said(body) for body in scripted.bodies] == [
        ["s", "a"],
        ["s", "a", "o\x1bk", "b"],
        ["s", "c"],
    ]
    scripted.script = lambda body: 400
    with pytest.raises(SetupError, match="answered 400"):
        baton("chat", scripted.url, stdin="a\n")


def test_chat_adds_pictures_to_the_next_message(scripted, tmp_path):
    scripted.script = lambda body: [text("ok", "stop")]
    (file := tmp_path / "a cat.png").write_bytes(b"abc")
    baton("chat", scripted.url, stdin=f"/image '{file}'\nWho?\nSure?")
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,YWJj"}}
    assert said(scripted.bodies[-1]) == [[picture, {"type": "text", "text": "Who?"}], "ok", "Sure?"]
    with pytest.raises(SetupError, match="cannot read"):
        baton("chat", scripted.url, stdin=f"/image {file}.gone\n")


def test_in_a_terminal_chat_outlives_ctrl_c_and_errors(scripted):
    answers = iter([[text("once upon"), 30.0], 503, [text("the end", "stop")]])
    scripted.script = lambda body: next(answers)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "baton", "chat", scripted.url]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)

    def expect(*parts):
        screen = b""
        while not all(part in screen for part in parts):
            assert select.select([ours], [], [], 30)[0], screen
            screen += os.read(ours, 4096)

    try:
        expect(b"> ")
        os.write(ours, b"a\n")
        expect(b"once upon")
        process.send_signal(signal.SIGINT)
        expect(b"> ")
        os.write(ours, b"b\n")
        expect(b"answered 503", b"> ")
        os.write(ours, b"c\n")
        expect(b"the end", b"> ")
        os.write(ours, b"\x04")
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    assert said(scripted.bodies[-1]) == ["a", "once upon", "c"]


def test_status_shows_each_worker(tiny_cluster):
    rows = tiny_cluster.wait_idle()
    result = baton("status", tiny_cluster.url)
    assert result.exit_code == 0
    lines = [line.split() for line in result.stdout.splitlines()]
    for row in rows:
        start = [row["id"], row["role"], "ready", "0", "0", f"0/{row['blocks_total']:,}"]
        assert [*start, f"{row['prefill_tokens']:,}"] in [line[:7] for line in lines]


def test_status_of_another_server(scripted):
    with pytest.raises(SetupError, match="/admin/workers answered 404"):
        baton("status", scripted.url)
