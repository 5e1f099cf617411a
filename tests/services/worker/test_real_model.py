"""SmolLM2-135M in float32 through separate processes gives the greedy text of transformers."""

import pytest
from transformers import AutoTokenizer

from tests.services.worker.support import all_at_once, complete, growth, pair, tokens_of
from tests.support.checkpoints import SMOL_135M
from tests.support.oracle import greedy_tokens

TEXTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "A relay team passes a baton from one runner to the next. If the baton is dropped, the team",
]


@pytest.fixture(scope="module")
def prompts():
    return AutoTokenizer.from_pretrained(SMOL_135M)(TEXTS).input_ids


def test_alone_in_a_batch_and_from_the_prefix_cache(smol_cluster, prompts):
    wanted = [greedy_tokens(SMOL_135M, prompt, 16) for prompt in prompts]
    with growth(smol_cluster, smol_cluster.services[-1]) as decode:
        assert tokens_of(smol_cluster, prompts[0]) == wanted[0]
        assert all_at_once(smol_cluster, prompts) == wanted
        again = complete(smol_cluster, prompts[2])
    assert again["choices"][0]["token_ids"] == wanted[2]
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 16
    assert decode["kv_bytes_received"] > 0
    assert decode["prefill_tokens"] == decode["preemptions"] == 0


@pytest.mark.slow
def test_under_preemption(prompts):
    with pair(SMOL_135M, decode=("--num-blocks", "6"), both_get=("--speculate", "off")) as cluster:
        with growth(cluster, cluster.decode) as grown:
            answers = all_at_once(cluster, prompts[:2], 64)
        assert answers == [greedy_tokens(SMOL_135M, prompt, 64) for prompt in prompts[:2]]
        assert grown["preemptions"] > 0


def sizes(tp, block_size=16):
    return "--tensor-parallel-size", tp, "--block-size", block_size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        *[(sizes(a), sizes(b)) for a, b in [(1, 2), (2, 1), (2, 3), (3, 1), (1, 4)]],
        (sizes(1, 16), sizes(1, 32)),
        (sizes(1, 32), sizes(1, 16)),
    ],
    ids=lambda flags: f"tp{flags[1]}-block{flags[3]}",
)
def test_between_any_degrees_and_block_sizes(prompts, prefill, decode):
    prompts = [*prompts, prompts[2] * 3]
    with pair(SMOL_135M, prefill, decode, ("--speculate", "ngram")) as cluster:
        with growth(cluster, cluster.decode) as grown:
            answers = [*all_at_once(cluster, prompts), tokens_of(cluster, prompts[3])]
        assert answers == [greedy_tokens(SMOL_135M, p, 16) for p in (*prompts, prompts[3])]
        assert grown["prefill_tokens"] == 0
