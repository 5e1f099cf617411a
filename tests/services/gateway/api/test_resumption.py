"""Streams that are continued with `Last-Event-ID`."""

import asyncio
import contextlib
import json
import random
import time
from collections import defaultdict

import pytest
import redis

from baton import client as client_module
from baton.client import Client, ServerError
from baton.services.gateway.http.bodies import MAX_BODY_BYTES, MAX_BUFFERED_BYTES
from baton.services.router.queue_delay import BURST_SHARE
from tests.services.gateway.http.test_connections import POST, connect
from tests.services.gateway.support import (
    AGENT_TURN,
    API_KEY,
    CHAT,
    COMPLETIONS,
    HELLO,
    WEATHER,
    scripted_cluster,
)
from tests.support.cluster import Cluster, wait_for

GROWING = {"content", "reasoning", "reasoning_content", "arguments", "text", "thinking"}
GROWING |= {"partial_json", "delta", "tokens", "role"}
CLAUDE_TOOL = {"name": "weather", "input_schema": WEATHER["parameters"]}
ROUTES = {
    CHAT: {"messages": HELLO, "tools": [{"type": "function", "function": WEATHER}], "n": 2},
    COMPLETIONS: {"prompt": ["Hi", "Ho"], "max_tokens": 40, "echo": True, "logprobs": 1},
    "/v1/messages": {"messages": HELLO, "tools": [CLAUDE_TOOL], "max_tokens": 900},
    "/v1/responses": {"input": "Hello", "tools": [{"type": "function", **WEATHER}]},
    "/generate_stream": {"inputs": "Hi", "parameters": {"stop": ["look"], "details": True}},
}


def send(cluster, path, body, last="0", **headers):
    headers |= {"Last-Event-ID": last}
    return cluster.http.post(path, json=body | {"stream": True}, headers=headers)


def stream(cluster, path, body, last="0"):
    """Each event's id, and the rest of it."""
    response = send(cluster, path, body, last)
    assert response.status_code == 200, response.text
    events = [event.partition("\n") for event in response.text.split("\n\n")[:-1]]
    assert all(first.startswith("id: ") for first, _, _ in events)
    return [(first[4:], rest) for first, _, rest in events]


def by_choice(events):
    """The events in an order that does not depend on how the choices' jobs interleave."""

    def choice(event):
        data = event.partition("data: ")[2]
        choices = json.loads(data).get("choices") if data.startswith("{") else None
        return choices[0]["index"] if choices else 99

    return sorted((event for _, event in events), key=choice)


def folded(events):
    """What a client makes of events, however a busy gateway has cut the text into them."""
    texts, values, numbers = defaultdict(str), defaultdict(set), []

    def add(place, value):
        if isinstance(value, dict):
            place = (*place, value.get("type"), value.get("index", value.get("output_index")))
            for name, each in value.items():
                add((*place, name), each)
        elif isinstance(value, list):
            for each in value:
                add(place, each)
        elif place[-1] == "sequence_number":
            numbers.append(value)
        elif place[-1] in GROWING:
            texts[place] += str(value or "")
        else:
            values[place].add(value)

    for _, event in events:
        add(("text",), json.loads(event.partition("data: ")[2].replace("[DONE]", '"done"')))
    assert numbers == list(range(len(numbers)))
    names = [event.split()[1] for _, event in events if event.startswith("event: ")]
    return texts, values, [name for name in names if "delta" not in name]


@pytest.mark.parametrize("path", ROUTES)
def test_a_resumed_stream_has_all_that_was_missed_and_no_more(agent, path):
    agent.say(AGENT_TURN)
    agent.worker.burst = 7
    whole = stream(agent, path, ROUTES[path])
    cuts = {0, 1, len(whole) - 2, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 4)}
    for at in cuts:
        joined = whole[: at + 1] + stream(agent, path, ROUTES[path], whole[at][0])
        assert folded(joined) == folded(whole), at


def tokens_of(events):
    chunks = [json.loads(event[6:]) for _, event in events if event != "data: [DONE]"]
    return [token for chunk in chunks for each in chunk["choices"] for token in each["token_ids"]]


def test_workers_continue_from_the_clients_tokens_and_redis_gets_few_writes(agent):
    agent.say("ab" * 300)
    body = {"prompt": "Hi", "max_tokens": 900, "return_token_ids": True}
    body["stream_options"] = {"include_usage": True}
    with redis.Redis.from_url(agent.redis_url) as store:
        before = set(store.keys("*journals:1:*"))
        first = stream(agent, COMPLETIONS, body)
        (key,) = set(store.keys("*journals:1:*")) - before
        assert 0 < store.hlen(key) < 600 / 30
        assert 0 < store.ttl(key) <= 600
        seed, got = agent.worker.requests[-1].params.seed, first[: len(first) // 2]

        agent.say("cd" * 300)  # as if rounding had changed the answer
        got += stream(agent, COMPLETIONS, body, got[-1][0])[:5]
        assert agent.worker.requests[-1].output == tokens_of(first[: len(first) // 2])
        rest = stream(agent, COMPLETIONS, body, got[-1][0])
        assert agent.worker.requests[-1].output == tokens_of(got)
        assert agent.worker.requests[-1].params.seed == seed
        assert len(tokens_of(got + rest)) == 601
        assert json.loads(rest[-2][1][6:])["usage"]["completion_tokens"] == 601

        store.delete(key)
        lost = send(agent, COMPLETIONS, body, first[-1][0])
        assert (lost.status_code, lost.json()["error"]["code"]) == (410, "stream_expired")


def test_a_refused_resumption_keeps_its_journal_and_adds_none(agent):
    agent.say("ab" * 100)
    body = {"prompt": "Hi", "max_tokens": 900, "return_token_ids": True}
    with redis.Redis.from_url(agent.redis_url) as store:
        before = set(store.keys("*journals:1:*"))
        whole = stream(agent, COMPLETIONS, body)
        (key,) = set(store.keys("*journals:1:*")) - before
        store.expire(key, 30)
        agent.worker.refusal = "busy"
        refused = send(agent, COMPLETIONS, body, whole[-3][0])
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert not any(each.admitted for each in agent.worker.requests)
        assert (set(store.keys("*journals:1:*")) - before, store.ttl(key) > 30) == ({key}, True)
    agent.worker.refusal = None
    assert folded(whole[:-2] + stream(agent, COMPLETIONS, body, whole[-3][0])) == folded(whole)


@pytest.mark.slow
def test_a_resumption_that_is_refused_unread_keeps_its_journal(tiny_model):
    size = MAX_BODY_BYTES - 1
    body = {"prompt": "Hi", "max_tokens": 400, "unknown": " " * (size - 1000)}
    unfinished = POST + b"Content-Length: %d\r\n\r\n" % (size + 1) + b" " * size
    with scripted_cluster(tiny_model) as cluster, cluster.fresh(), contextlib.ExitStack() as stack:
        store = stack.enter_context(redis.Redis.from_url(cluster.redis_url))
        cluster.say("ab" * 100)
        whole = stream(cluster, COMPLETIONS, body)
        (key,) = store.keys("*journals:1:*")
        store.expire(key, 100)
        for _ in range(MAX_BUFFERED_BYTES // size):
            stack.enter_context(connect(cluster.url)).sendall(unfinished)
        refused = send(cluster, COMPLETIONS, body, whole[-3][0])
        assert "too many large bodies" in refused.text
        assert store.ttl(key) > 100


def test_an_id_of_version_1_still_resumes(agent):
    agent.say("Hello")
    whole = stream(agent, COMPLETIONS, body := {"prompt": "Hi"})
    old = "1." + whole[0][0].rpartition(".")[2]
    assert folded(whole[:1] + stream(agent, COMPLETIONS, body, old)) == folded(whole)


@pytest.mark.slow
@pytest.mark.parametrize("roles", [["both"], ["prefill", "decode"]])
@pytest.mark.parametrize(
    ("gateway_flags", "worker_flags"),
    [
        (["--max-queue-seconds", 0.3], []),
        (["--max-queue-seconds", 0], ["--max-waiting", 4]),
    ],
)
def test_overloaded_workers_refuse_a_resumption_and_it_loses_nothing(
    tiny_model, roles, gateway_flags, worker_flags
):
    body = {"prompt": "Hi", "max_tokens": 80, "ignore_eos": True, "return_token_ids": True}
    crowd = body | {"prompt": [[n] for n in range(200)], "max_tokens": 400, "stream": True}
    with Cluster(tiny_model, gateway_flags) as cluster:
        for role in roles:
            cluster.add_worker(role, "--max-num-seqs", 2, *worker_flags)
        cluster.wait_ready()
        cases = [
            (each, stream(cluster, COMPLETIONS, each))
            for each in (body | {"logprobs": 0}, body | {"logprobs": 0, "n": 2})
        ]
        with cluster.http.stream("POST", COMPLETIONS, json=crowd):
            wait_for(lambda: sum(row["waiting"] for row in cluster.workers()) > 100)
            time.sleep(BURST_SHARE * gateway_flags[1])  # until then, a burst is admitted
            for each, whole in cases:
                for last in ("0", whole[0][0], whole[60][0]):
                    assert send(cluster, COMPLETIONS, each, last).status_code == 429
        cluster.wait_idle()
        for each, whole in cases:
            for _ in range(50):  # the gateway forgets a queue's pace only after a while
                if send(cluster, COMPLETIONS, each, whole[60][0]).status_code != 429:
                    break
                time.sleep(0.1)
            joined = whole[:61] + stream(cluster, COMPLETIONS, each, whole[60][0])
            assert tokens_of(enumerate(by_choice(joined))) == tokens_of(enumerate(by_choice(whole)))


def test_ids_are_sent_only_on_request_and_fit_only_their_request(agent):
    agent.say("Hello")
    body = {"prompt": "Hi"}
    assert "id: " not in agent.http.post(COMPLETIONS, json=body | {"stream": True}).text
    (event_id, _), *_ = stream(agent, COMPLETIONS, body)
    changed = event_id[:30] + "AB"[event_id[30] == "A"] + event_id[31:]
    cases = [(body, each) for each in (changed, event_id[:9], "3" + event_id[1:], "", "1.", "7")]
    for asked, last in [*cases, ({"prompt": "Ho"}, event_id), (body, b"1.\xe9")]:
        response = send(agent, COMPLETIONS, asked, last)
        assert (response.status_code, response.json()["error"]["code"]) == (400, "unknown_event_id")


def test_a_stored_response_keeps_its_id(agent):
    agent.say("One two three")
    with agent.http.stream(
        "POST",
        "/v1/responses",
        json={"input": "Hi", "stream": True},
        headers={"Last-Event-ID": "0"},
    ) as response:
        lines = response.iter_lines()
        last, _, data = next(lines)[4:], next(lines), next(lines)
    response_id = json.loads(data[6:])["response"]["id"]
    stream(agent, "/v1/responses", {"input": "Hi"}, last)
    stored = agent.http.get(f"/v1/responses/{response_id}").json()
    assert stored["output"][0]["content"][0]["text"] == "One two three"


def test_real_workers_give_the_same_sampled_choices(tiny):
    body = {"prompt": "Hi", "n": 3, "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    whole = stream(tiny, COMPLETIONS, body)
    for at in (0, len(whole) // 2):
        joined = whole[: at + 1] + stream(tiny, COMPLETIONS, body, whole[at][0])
        assert tokens_of(enumerate(by_choice(joined))) == tokens_of(enumerate(by_choice(whole)))
    beams = {"prompt": "Hi", "n": 2, "use_beam_search": True, "max_tokens": 3, "logprobs": 1}
    whole = stream(tiny, COMPLETIONS, beams | {"return_token_ids": True})
    rest = stream(tiny, COMPLETIONS, beams | {"return_token_ids": True}, whole[0][0])
    assert tokens_of(rest) == tokens_of(whole[1:]) != []


def test_real_workers_give_the_same_log_probabilities_and_penalties(tiny):
    def scores(events):
        chunks = [json.loads(each[6:]) for each in by_choice(events) if each != "data: [DONE]"]
        return [value for c in chunks for value in c["choices"][0]["logprobs"]["token_logprobs"]]

    body = {"prompt": ["Hi there", "Ho there"], "n": 2, "max_tokens": 8, "ignore_eos": True}
    body |= {"echo": True, "logprobs": 1, "frequency_penalty": -2, "return_token_ids": True}
    whole = stream(tiny, COMPLETIONS, body)
    for at in (0, 2, len(whole) // 2):  # at first, some choices have yet to echo their prompt
        joined = whole[: at + 1] + stream(tiny, COMPLETIONS, body, whole[at][0])
        assert tokens_of(enumerate(by_choice(joined))) == tokens_of(enumerate(by_choice(whole)))
        assert scores(joined) == pytest.approx(scores(whole), abs=1e-3)


@pytest.mark.slow
def test_another_gateway_continues_a_stream_but_not_for_another_key(tiny_model):
    keys = ("--api-key", API_KEY, "--api-key", "other")
    with (
        scripted_cluster(tiny_model, *keys) as first,
        Cluster(tiny_model, ["--redis-url", first.redis_url, *keys]) as second,
    ):
        wait_for(lambda: second.http.get("/ready").is_success)
        first.say("ab" * 150)
        body = {"prompt": "Hi", "max_tokens": 400, "return_token_ids": True}
        whole = stream(first, COMPLETIONS, body)
        first.gateway.kill()
        last = whole[-9][0]
        assert (
            send(second, COMPLETIONS, body, last, Authorization="Bearer other").status_code == 400
        )
        second.http.headers["Authorization"] = f"Bearer {API_KEY}"
        assert tokens_of(stream(second, COMPLETIONS, body, last)) == tokens_of(whole[-8:])


def chat_across(cluster, end, restart):
    """What the chat client reads if `end` is called in mid-answer, and then `restart`."""

    async def read():
        said, restarting = "", None
        async with Client(cluster.url, None, 60) as client:
            async for chunk in client.stream(CHAT, {"messages": HELLO}, resumes=True):
                said += chunk.choices[0].content
                if len(said) > 120 and not restarting:
                    end()
                    restarting = asyncio.create_task(asyncio.to_thread(restart))
        await restarting
        return said

    return asyncio.run(read())


@pytest.mark.slow
@pytest.mark.parametrize("end", ["kill", "stop"])
def test_the_chat_client_resumes_by_itself(tiny_model, end):
    text = " ".join(map(str, range(100)))
    with scripted_cluster(tiny_model, "--drain-timeout", "0.1") as cluster:
        cluster.say(text)
        cluster.worker.step_seconds = 0.02
        assert chat_across(cluster, getattr(cluster.gateway, end), cluster.restart_gateway) == text
        assert len(cluster.worker.requests[-1].output) > 120


@pytest.mark.slow
def test_the_chat_client_gives_up_on_an_overload_that_lasts(tiny_model, monkeypatch):
    monkeypatch.setattr(client_module, "_BUSY_SECONDS", 0)

    def overload():
        cluster.worker.refusal = "busy"
        cluster.restart_gateway()

    with scripted_cluster(tiny_model) as cluster:
        cluster.say(" ".join(map(str, range(100))))
        cluster.worker.step_seconds = 0.02
        with pytest.raises(ServerError, match="429"):
            chat_across(cluster, cluster.gateway.kill, overload)


@pytest.mark.slow
def test_the_chat_client_waits_out_an_overload_only_to_resume(tiny_model, monkeypatch):
    text = " ".join(map(str, range(100)))

    def overload():
        cluster.worker.refusal = "busy"
        cluster.restart_gateway()
        wait_for(lambda: cluster.gateway.log().count("overloaded") >= 3)
        monkeypatch.setattr(client_module, "_RESUME_SECONDS", 0)  # as if its time were up
        wait_for(lambda: cluster.gateway.log().count("overloaded") >= 6)
        cluster.worker.refusal = None

    with scripted_cluster(tiny_model) as cluster:
        cluster.say(text)
        cluster.worker.step_seconds = 0.02
        assert chat_across(cluster, cluster.gateway.kill, overload) == text
        cluster.worker.refusal = "busy"
        with pytest.raises(ServerError, match="429"):
            chat_across(cluster, cluster.gateway.kill, overload)
