"""The identity of the weights, from real workers to answers."""

import json
import shutil

import pytest

import baton
from tests.models.loading.test_identity import flip_a_bit
from tests.services.gateway.support import COMPLETIONS, post
from tests.services.gateway.test_offline import FLAGS, SETTINGS
from tests.support.cluster import START_SECONDS, Cluster, wait_for
from tests.support.scripted import baton as command

CHAT = {"model": "", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}


def test_every_answer_and_chunk_names_the_weights(tiny):
    (weights,) = {row["weights"] for row in tiny.workers()}
    answers = [
        tiny.openai.completions.create(model="", prompt="Hi", max_tokens=2),
        tiny.openai.embeddings.create(model="", input="Hi"),
        *tiny.openai.chat.completions.create(
            **CHAT, stream=True, stream_options={"include_usage": True}
        ),
    ]
    assert {each.system_fingerprint for each in answers} == {f"fp_{weights[:16]}"}


@pytest.mark.parametrize("stream", [False, True])
def test_protocols_without_the_field_name_them_in_a_header(tiny, stream):
    bodies = {
        "/v1/messages": CHAT,
        "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
        "/": {"inputs": "Hi", "parameters": {"max_new_tokens": 2}},
    }
    served = post(tiny, COMPLETIONS, prompt="Hi", max_tokens=1)["system_fingerprint"]
    for path, body in bodies.items():
        answer = tiny.http.post(path, json=body | {"stream": stream})
        assert answer.headers["x-system-fingerprint"] == served


def test_offline_answers_name_the_same_weights(tiny, tmp_path):
    served = post(tiny, COMPLETIONS, prompt="Hi", max_tokens=1)["system_fingerprint"]
    with baton.LLM(tiny.model, **SETTINGS) as llm:
        assert llm.generate("Hi", max_tokens=1)[0].system_fingerprint == served
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": CHAT}
    (tmp_path / "in").write_text(json.dumps(line))
    command("run-batch", tiny.model, "-i", tmp_path / "in", "-o", tmp_path / "out", *FLAGS)
    body = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert body["system_fingerprint"] == served


@pytest.mark.slow
def test_a_stranger_stands_by_until_the_old_workers_stop(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with Cluster(model) as cluster:

        def states():
            return {row["pid"]: row["state"] for row in cluster.workers()}

        def named():
            return post(cluster, COMPLETIONS, prompt="Hi", max_tokens=2)["system_fingerprint"]

        old = [cluster.add_worker("both", "--tensor-parallel-size", size) for size in (1, 2)]
        cluster.wait_ready()
        flip_a_bit(model / "model.safetensors")
        new = cluster.add_worker("both")
        wait_for(lambda: states().get(new.pid) in ("ready", "standby"), START_SECONDS, cluster.logs)
        assert states()[new.pid] == "standby"
        wait_for(lambda: "has other weights" in cluster.gateway.log(), 10, cluster.logs)
        (before,) = {named() for _ in range(6)}
        for worker in old:
            worker.stop()
        cluster.wait_ready()
        assert named() != before
