"""Ranks over NCCL, with their collectives in CUDA graphs. One card is enough."""

import json

import psutil
import pytest
import torch

from tests.engine.support import random_prompt
from tests.services.worker.ranks.test_pipeline import CHUNKS, assert_handed_over, sizes
from tests.services.worker.support import pair, tokens_of
from tests.support.cluster import Cluster
from tests.support.oracle import greedy_tokens

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

FLAGS = ("--device", "cuda", "--dtype", "float32", "--num-blocks", 64, "--max-num-seqs", 8, *CHUNKS)
FLAGS += ("--gpu-memory-utilization", 0.3, "--distributed-backend", "nccl", "--log-level", "debug")


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [(sizes(2), sizes(1, 2)), (sizes(1, 2), sizes(2)), (sizes(1), sizes(2, 2))],
    ids=["pp2-tp2", "tp2-pp2", "one-tp2pp2"],
)
def test_layouts_match_transformers_in_graphs(deep_model, prefill, decode):
    with pair(deep_model, prefill, decode, FLAGS) as cluster:
        assert "ranks have joined over nccl" in cluster.decode.log()
        assert "recorded" in cluster.decode.log()
        assert_handed_over(cluster, deep_model, 1e-3)
        prompt = random_prompt(40, 7)  # without logprobs, sampling is a graph too
        assert tokens_of(cluster, prompt, 24) == greedy_tokens(deep_model, prompt, 24)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_lost_rank_ends_its_worker_and_its_stream_goes_on(deep_model, fault):
    prompt, tokens = random_prompt(20, 30), []
    body = {"prompt": prompt, "max_tokens": 350, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True}
    with pair(deep_model, (), sizes(1, 2), FLAGS) as cluster:
        (rank,) = psutil.Process(cluster.decode.pid).children()
        with cluster.http.stream("POST", "/v1/completions", json=body) as reply:
            for line in (line for line in reply.iter_lines() if line.startswith("data: {")):
                tokens += json.loads(line[5:])["choices"][0]["token_ids"]
                if len(tokens) > 5 and cluster.decode.expected:
                    cluster.decode.expected = False
                    getattr(rank, fault)()
                    assert cluster.decode.process.wait(20) == 1
        assert "lost a job" in cluster.gateway.log()
    assert tokens == greedy_tokens(deep_model, prompt, 350)
    assert not rank.is_running()


@pytest.mark.timeout(900)
def test_symmetric_memory_is_used_only_between_cards(deep_model):
    """On one card it must be passed over. With two, it must pass its check and be timed."""
    with Cluster(deep_model) as cluster:
        worker = cluster.add_worker("both", *FLAGS, *sizes(1, 2), "--enable-torch-symm-mem")
        cluster.wait_ready()
        verdict = "adds up to" if torch.cuda.device_count() > 1 else "is not used"
        assert f"symmetric memory {verdict}" in worker.log()
        prompt = random_prompt(40, 7)
        assert tokens_of(cluster, prompt, 24) == greedy_tokens(deep_model, prompt, 24)
