"""Pictures in a fleet that changes: encoders, failovers, and workers that read only text."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.models.towers.support import (
    asked,
    checked_chat,
    openai_messages,
    picture,
    reference_answer,
)
from tests.services.worker.support import growth, row_of
from tests.support.cluster import Cluster, wait_for

pytestmark = pytest.mark.slow

QUICK = ("--peer-timeout", "1.5")


def test_pictures_outlive_every_worker_that_had_them(vision_model):
    folder = vision_model("qwen2_5_vl")
    with Cluster(folder, QUICK) as cluster:
        text_only = cluster.add_worker("both", *QUICK, "--language-model-only")
        cluster.wait_ready()
        body = {"messages": openai_messages([[picture(0)]])}
        reply = cluster.http.post("/v1/chat/completions", json=body)
        assert (reply.status_code, "takes image input" in reply.text) == (400, True)

        # Both ranks of this one get the rows, and over TCP.
        wide = ("--tensor-parallel-size", 2, "--kv-connector", "zmq")
        prefill = cluster.add_worker("prefill", *QUICK, *wide)
        encoder, *decoders = (cluster.add_worker(r, *QUICK) for r in ("encode", "decode", "decode"))
        cluster.wait_ready()
        chats = [[[picture(seed % 3), str(seed), picture(9)]] for seed in range(6)]
        with growth(cluster, prefill) as grown, ThreadPoolExecutor(6) as pool:
            bodies = [{"messages": openai_messages(each), "max_tokens": 2} for each in chats]
            for reply in pool.map(
                lambda b: cluster.http.post("/v1/chat/completions", json=b), bodies
            ):
                reply.raise_for_status()
        assert (grown["tower_runs"], grown["media_received"]) == (0, 4)
        assert row_of(cluster, encoder)["tower_runs"] == 4
        checked_chat(cluster, chats[0])

        # The job is already on its way when the gateway finds the encoder silent.
        encoder.freeze()
        with growth(cluster, prefill) as grown:
            checked_chat(cluster, [[picture(4), "Without an encoder"]])
        assert grown["tower_runs"] == 1
        encoder.kill()

        # Nobody is left with the picture's KV or its rows, so a decode worker loads its tower.
        turns, tokens = [["Once more ", picture(5), picture(6, 24, 64)]], []
        body = {"messages": openai_messages(turns), "stream": True} | asked(700)
        with cluster.http.stream("POST", "/v1/chat/completions", json=body) as reply:
            for line in reply.iter_bytes():
                for event in line.split(b"data: {")[1:]:
                    chunk = json.loads(b"{" + event.split(b"\n\n")[0])
                    tokens += chunk["choices"][0].get("token_ids") or []
                if len(tokens) > 5 and prefill.expected:
                    prefill.kill()
                    (busy,) = wait_for(
                        lambda: [d for d in decoders if row_of(cluster, d)["running"]]
                    )
                    busy.kill()
        assert tokens == reference_answer(folder, turns, 700)[1]
        (last,) = (each for each in decoders if each.expected)
        cluster.wait_idle()
        assert row_of(cluster, last)["tower_runs"] == 2
        assert row_of(cluster, text_only)["prefill_tokens"] == 0
