"""Text, stops, usage and failures, with a worker that says what each test needs."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import openai
import pytest

from tests.services.gateway.support import API_KEY, CHAT, COMPLETIONS, HELLO, both_ways, events
from tests.support.cluster import wait_for

COUNTING = " 4, 5, 7, 5, 6, 8"


@pytest.mark.parametrize("burst", [1, 3, 100])
@pytest.mark.parametrize(
    ("fields", "text", "tokens", "reason"),
    [
        ({"stop": ["5, 6"]}, " 4, 5, 7, ", 14, "stop"),
        ({"stop": "8 and"}, COUNTING, 18, "stop"),
        ({"stop": ["5, 6"], "max_tokens": 13}, " 4, 5, 7, 5, ", 13, "length"),
        ({"stop": ["5, 6"], "max_tokens": 14}, " 4, 5, 7, ", 14, "stop"),
        ({"stop": ["7", "a", "b", "c", "4, 5"]}, " ", 5, "stop"),
        ({"stop": ["5, 6"], "include_stop_str_in_output": True}, " 4, 5, 7, 5, 6", 14, "stop"),
        ({"stop": ["5"], "min_tokens": 6}, " 4, 5, 7, ", 11, "stop"),
    ],
)
def test_stop_strings(scripted, burst, fields, text, tokens, reason):
    scripted.say(COUNTING)
    scripted.worker.burst = burst
    (choice,) = both_ways(scripted, prompt="1, 2, 3,", **{"max_tokens": 50} | fields)
    assert (choice["text"], choice["finish_reason"]) == (text, reason)
    assert len(choice["token_ids"]) == tokens


def test_a_stop_string_ends_the_job(scripted):
    scripted.say("one. two", end=False)
    choices = both_ways(scripted, prompt=["a", "b"], n=2, stop=".")
    assert [(c["index"], c["text"]) for c in choices] == [(index, "one") for index in range(4)]
    wait_for(lambda: not scripted.worker.open_jobs)


def test_characters_split_over_tokens(scripted):
    scripted.say(text := "a😀漢字👩‍👩‍👧é")
    assert both_ways(scripted, prompt="Hi", max_tokens=50)[0]["text"] == text
    assert both_ways(scripted, prompt="Hi", max_tokens=6)[0]["text"] == "a😀\ufffd"


def test_special_tokens_in_the_text(scripted):
    scripted.say("a<s>b")
    shown = {"skip_special_tokens": False}
    assert both_ways(scripted, prompt="Hi")[0]["text"] == "ab"
    assert both_ways(scripted, prompt="Hi", **shown)[0]["text"] == "a<s>b"
    (choice,) = both_ways(scripted, prompt="Hi", **shown, include_stop_str_in_output=True)
    assert choice["text"] == "a<s>b</s>"


def test_a_chat_stream_through_the_openai_client(scripted):
    scripted.say("Hi 😀")
    usage = {"include_usage": True}
    with scripted.openai.chat.completions.stream(
        model=scripted.model, messages=HELLO, stream_options=usage
    ) as stream:
        streamed = stream.get_final_completion()
    whole = scripted.openai.chat.completions.create(model=scripted.model, messages=HELLO)
    for answer in (streamed, whole):
        (choice,) = answer.choices
        assert (choice.message.role, choice.message.content) == ("assistant", "Hi 😀")
        assert (choice.finish_reason, answer.usage.completion_tokens) == ("stop", 8)


def test_continuous_usage(scripted):
    scripted.say("abc")
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last, _ = events(
        scripted, CHAT, messages=HELLO, stream_options=options, return_token_ids=True
    )
    counts = accumulate(len(chunk["choices"][0]["token_ids"]) for chunk in chunks)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(counts)
    assert last["usage"]["completion_tokens"] == 4
    first = chunks[0]["choices"][0]["delta"]
    assert (first["role"], first["content"][0]) == ("assistant", "a")


def test_tokens_that_pile_up_leave_in_one_chunk(scripted):
    scripted.say("a" * 200)
    scripted.worker.step_seconds = 0.005
    stream = scripted.openai.completions.create(model="", prompt="Hi", max_tokens=200, stream=True)
    scripted.gateway.freeze()
    scripted.worker.step_seconds = 0
    wait_for(lambda: not scripted.worker.open_jobs)
    scripted.gateway.thaw()
    texts = [chunk.choices[0].text for chunk in stream]
    assert "".join(texts) == "a" * 200
    assert len(texts) < 200


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("said", ["", "some"])
def test_hanging_up_stops_generation(scripted, stream, said):
    scripted.say(said, end=False)
    body = json.dumps({"prompt": ["a", "b"], "stream": stream})
    head = f"Authorization: Bearer {API_KEY}\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", scripted.http.base_url.port), 10) as connection:
        connection.sendall(
            f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\n{head}\r\n\r\n{body}".encode()
        )
        wait_for(lambda: scripted.worker.open_jobs == 2)
        if stream and said:
            assert connection.recv(12) == b"HTTP/1.1 200"
        else:  # nothing is sent before the first token
            connection.settimeout(0.1)
            with pytest.raises(TimeoutError):
                connection.recv(1)
    wait_for(lambda: not scripted.worker.open_jobs)


def test_two_requests_with_one_request_id(scripted):
    scripted.say("both")
    scripted.worker.step_seconds = 0.02

    def ask(_):
        headers = {"X-Request-Id": "same"}
        return scripted.openai.completions.create(model="", prompt="Hi", extra_headers=headers)

    with ThreadPoolExecutor() as pool:
        assert [answer.choices[0].text for answer in pool.map(ask, "ab")] == ["both"] * 2


@pytest.mark.parametrize(("kind", "status"), [("busy", 429), ("invalid", 400), ("lost", 503)])
def test_a_failure_before_the_first_token_has_its_status(scripted, kind, status):
    scripted.worker.refusal = kind
    with pytest.raises(openai.APIStatusError) as caught:
        scripted.openai.completions.create(model="", prompt="Hi", stream=True)
    assert caught.value.status_code == status
    assert ("retry-after" in caught.value.response.headers) == (status != 400)


def test_a_failure_in_mid_stream_raises_in_the_client(scripted):
    scripted.say("a", end=False)
    stream = scripted.openai.completions.create(model="", prompt="Hi", stream=True)
    assert next(stream).choices[0].text == "a"
    scripted.worker.refusal = "lost"
    with pytest.raises(openai.APIError, match="workers failed"):
        next(stream)
