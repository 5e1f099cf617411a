"""Which requests mark their conversations, through a real gateway and workers."""

import pytest

from tests.engine.support import random_prompt
from tests.services.worker.support import complete, pair
from tests.support.cluster import Cluster
from tests.support.reciting import padded_chat, save_reciter

pytestmark = pytest.mark.slow

POOL = ("--num-blocks", 72, "--max-num-seqs", 2)


def flood(cluster, length, **fields):
    for seed in range(8):
        complete(cluster, random_prompt(length, f"{seed} {fields}"), 2, **fields)


def test_a_cache_key_and_cache_control_mark_within_the_api_keys_share(tiny_model):
    def cached(key, text, marked=False):
        block = {"type": "text", "text": text * 100}
        block |= {"cache_control": {"type": "ephemeral", "ttl": "1h"}} if marked else {}
        body = {"max_tokens": 2, "messages": [{"role": "user", "content": [block]}]}
        reply = cluster.http.post("/v1/messages", json=body, headers={"X-Api-Key": key})
        return reply.raise_for_status().json()["usage"]["cache_read_input_tokens"]

    keys = ("--api-key", "modest", "--api-key", "greedy", "--admin-key", "admin")
    with pair(tiny_model, both_get=POOL, gateway=keys) as cluster:
        cached("modest", "a", marked=True)
        cached("modest", "c")
        cluster.http.headers["Authorization"] = "Bearer modest"
        for route, fields in [
            ("chat/completions", {"messages": [{"role": "user", "content": "b" * 100}]}),
            ("responses", {"input": "d" * 100, "max_output_tokens": 2}),
        ]:
            limit = {"max_tokens": 2} if "messages" in fields else {}
            body = fields | limit | {"prompt_cache_key": "thread"}
            cluster.http.post(f"/v1/{route}", json=body).raise_for_status()
        cluster.http.headers["Authorization"] = "Bearer greedy"
        for number in range(3):
            flood(cluster, 150, prompt_cache_key=f"key {number}")
        del cluster.http.headers["Authorization"]
        assert [cached("modest", text) >= 96 for text in "abdc"] == [True, True, True, False]
        assert not any(row["dropped_frames"] for row in cluster.wait_idle())

        body = {"max_tokens": 1, "messages": [{"role": "user", "content": "a"}]}
        body["cache_control"] = {"type": "ephemeral", "ttl": "1y"}
        reply = cluster.http.post("/v1/messages", json=body, headers={"X-Api-Key": "modest"})
        assert (reply.status_code, "cache_control.ttl" in reply.text) == (400, True)


def test_returning_conversations_have_a_share_for_each_key_and_beams_are_none(tiny_model):
    def cached(key, prompt, **fields):
        cluster.http.headers["Authorization"] = f"Bearer {key}"
        return complete(cluster, prompt, 3, **fields)["usage"]["prompt_tokens_details"]

    keys = ("--api-key", "modest", "--api-key", "greedy", "--admin-key", "admin")
    with Cluster(tiny_model, keys) as cluster:
        cluster.add_worker("both", *POOL)
        cluster.wait_ready()
        returning, searched = random_prompt(100, "returning"), random_prompt(100, "searched")
        for _ in range(2):
            cached("modest", returning)
        cached("modest", searched, use_beam_search=True, n=2, ignore_eos=False)
        for seed in range(32):  # each prompt comes twice
            cached("greedy", random_prompt(150, seed // 2))
        hits = [cached("modest", each)["cached_tokens"] for each in (returning, searched)]
    assert hits == [96, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_marks_if_it_calls_a_tool(tmp_path, stream):
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}\n{% endfor %}Reply:"
    call = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
    scripts = save_reciter(tmp_path, template, {"call": call, "text": "Hi!"}, first=96, context=512)
    flags = ("--tool-call-parser", "hermes")
    with Cluster(tmp_path, flags) as cluster:
        cluster.add_worker("both", *POOL)
        cluster.wait_ready()
        tools = [{"type": "function", "function": {"name": "look"}}]
        bodies = [
            padded_chat(cluster, script, messages=[{"role": "user", "content": name}], tools=tools)
            | {"cache_salt": name}
            for name, script in scripts.items()
        ]
        for body in bodies:
            cluster.http.post(
                "/v1/chat/completions", json=body | {"stream": stream}
            ).raise_for_status()
        flood(cluster, 300)
        replies = [cluster.http.post("/v1/chat/completions", json=body).json() for body in bodies]
    assert [each["choices"][0]["finish_reason"] for each in replies] == ["tool_calls", "stop"]
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies] == [80, 0]
