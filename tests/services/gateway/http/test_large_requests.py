"""Whatever one request asks, the gateway answers others and its memory stays bounded."""

import asyncio
import contextlib
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from baton.services.gateway.offload import offload
from tests.services.gateway.http.test_connections import POST, connect
from tests.services.gateway.support import CHAT, COMPLETIONS, HELLO, events, post, scripted_cluster
from tests.support.cluster import wait_for

MIB = 2**20
FULL = 16 * MIB - 4096
CONTEXT = 131_072


def filled(template, item, size=FULL):
    """The body `template`, with as many of `item` in place of `...` as fit."""
    return template.replace("...", ",".join([item] * (size // (len(item.encode()) + 1))))


def scored(**fields):
    return json.dumps({"prompt": [7] * 1480, "n": 128, "max_tokens": 1} | fields)


def tool(schema):
    function = {"name": "f", "parameters": {"enum": schema}}
    return json.dumps({"messages": HELLO, "tools": [{"function": function}]})


SAYS = json.dumps({"role": "assistant", "content": "a" * 2020})
THINKS = json.dumps({"type": "thinking", "thinking": "a" * 150})
NULL_PART = '{"type":"text","text":"","x":null}'
# By name: the route, a function that makes the body, and the status.
LARGE = {
    "empty items": ("/v1/responses", lambda: filled('{"input":[{"role":null},...]}', "{}"), 413),
    "most items": (
        "/v1/responses",
        lambda: filled('{"input":[{"role":null},...]}', '{"":0}', 7 * 249_000),
        400,
    ),
    "one long turn": ("/v1/responses", lambda: filled('{"input":[...]}', SAYS), 400),
    "thoughts": (
        "/v1/messages",
        lambda: filled(
            '{"max_tokens":1,"messages":[{"role":"assistant","content":[...]}]}', THINKS
        ),
        200,
    ),
    "text parts": (
        CHAT,
        lambda: filled('{"messages":[{"role":"user","content":[...]}]}', NULL_PART),
        413,
    ),
    "schema in a string": (CHAT, lambda: filled('{"guided_json":"[...]"}', r"\u005b]"), 413),
    "numbers in a tool": (CHAT, lambda: filled(tool("@").replace('"@"', "[...]"), "0.1"), 400),
    "token ids": (COMPLETIONS, lambda: filled('{"n":1.0,"prompt":[...]}', "7"), 400),
    "many prompts": (
        COMPLETIONS,
        lambda: filled(
            '{"max_tokens":1,"prompt":[...]}', str([7] * 8000).replace(" ", ""), 15 * MIB
        ),
        200,
    ),
    "repeated metadata": (
        "/v1/responses",
        lambda: filled('{"input":"a","stream":true,"metadata":{"a":"..."}}', "é"),
        200,
    ),
    "prompt of emoji": ("/generate", lambda: '{"inputs":"%s"}' % ("🦊" * 4_000_000), 400),
    "emoji to tokenize": ("/tokenize", lambda: '{"prompt":"%s"}' % ("🦊" * 2_000_000), 400),
    "spans": ("/tokenize", lambda: '{"inputs":"%s"}' % ("a " * 1_000_000), 200),
    "prompt logprobs": (COMPLETIONS, lambda: scored(prompt_logprobs=20), 200),
    "streamed logprobs": (COMPLETIONS, lambda: scored(prompt_logprobs=20, stream=True), 200),
    "echoed logprobs": (COMPLETIONS, lambda: scored(echo=True, logprobs=20, stream=True), 200),
    "prompt ids": (
        COMPLETIONS,
        lambda: scored(prompt=[[100] * 130_000] * 8, return_token_ids=True),
        200,
    ),
}


@pytest.fixture(scope="module")
def roomy(tiny_model):
    with scripted_cluster(tiny_model, context=CONTEXT) as cluster:
        yield cluster


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE)
def test_health_answers_and_memory_stays_bounded(roomy, name):
    path, make_body, status = LARGE[name]
    body, gateway = make_body().encode(), psutil.Process(roomy.gateway.pid)

    def ask():
        with roomy.http.stream("POST", path, content=body) as response:
            for _ in response.iter_raw():
                pass
            return response.status_code

    before = most = gateway.memory_info().rss
    longest = 0
    with roomy.fresh(), ThreadPoolExecutor() as pool:
        answer = pool.submit(ask)
        while not answer.done():
            # The gateway's own processor time, which other work on this host does not stretch.
            start, used = time.monotonic(), sum(gateway.cpu_times()[:2])
            roomy.http.get("/health").raise_for_status()
            used = sum(gateway.cpu_times()[:2]) - used
            longest = max(longest, min(used, time.monotonic() - start))
            most = max(most, gateway.memory_info().rss)
            time.sleep(0.02)
    print(f"{name}: /health took {longest:.2f} s, and memory grew by {(most - before) // MIB} MiB")
    assert longest < 1
    assert most - before < 1024 * MIB
    assert answer.result() == status


@pytest.mark.anyio
@pytest.mark.parametrize("size", [MIB // 2, FULL])
async def test_many_large_requests_take_turns_and_let_small_ones_pass(size):
    started, release = [], threading.Event()

    def work():
        started.append(True)
        release.wait(30)

    large = asyncio.gather(*(offload(work, size) for _ in range(40)))
    try:
        await asyncio.wait_for(asyncio.ensure_future(offload(list, 5000)), 10)
        assert len(started) <= 2
    finally:
        release.set()
        await large


@pytest.mark.slow
def test_unfinished_bodies_hold_bounded_memory_and_let_small_ones_pass(roomy):
    gateway = psutil.Process(roomy.gateway.pid)
    before = gateway.memory_info().rss
    unfinished = POST + b"Content-Length: %d\r\n\r\n" % (FULL + 1) + b" " * FULL
    large = b'{"prompt": "Hi", "max_tokens": 1}'.rjust(FULL)
    with roomy.fresh(), contextlib.ExitStack() as stack:
        for _ in range(80):
            stack.enter_context(connect(roomy.url)).sendall(unfinished)
        assert gateway.memory_info().rss - before < 768 * MIB
        assert roomy.http.post(COMPLETIONS, content=large).status_code == 429
        post(roomy, prompt="Hi", max_tokens=1)
    wait_for(lambda: roomy.http.post(COMPLETIONS, content=large).is_success)


def test_a_body_of_too_many_parts_is_refused(scripted):
    response = scripted.http.post(CHAT, content=filled('{"unknown":[...]}', "[]", 2 * MIB))
    assert response.status_code == 413
    assert "objects, arrays and strings" in response.json()["error"]["message"]


def test_an_answer_of_many_blocks_is_the_same_whole_and_streamed(scripted):
    body = {"prompt": list(range(200)), "n": 8, "echo": True, "logprobs": 3, "prompt_logprobs": 20}
    choices = post(scripted, **body)["choices"]
    assert len(json.dumps(choices)) > MIB
    assert [len(each["prompt_logprobs"]) for each in choices] == [200] * 8
    assert [len(each["logprobs"]["top_logprobs"]) for each in choices] == [201] * 8
    assert [chunk["choices"][0] for chunk in events(scripted, **body)[:-1]] == choices


def test_any_text_survives_in_a_stream_of_ascii(scripted):
    text = "".join(random.Random(0).choices('\\\\""u0é🦊\x7f\x00\n', k=150))
    scripted.say(text)
    scripted.worker.burst = 1000
    chunks = events(scripted, prompt="a", max_tokens=500)[:-1]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text


@pytest.mark.slow
def test_a_prompt_too_large_to_tokenize_whole_is_truncated_as_any_other(roomy):
    text = "".join(random.Random(0).choices("🦊猫a ", k=600_000))
    with roomy.fresh():
        post(roomy, prompt=text, truncate_prompt_tokens=100_000)
        assert roomy.worker.requests[-1].prompt == roomy.encode(text[-100_000:])[-100_000:]
