"""Each family through separate processes, from one degree of tensor parallelism to another."""

import os

import pytest
from transformers import AutoTokenizer

from baton.models.loading.hub import fetch_checkpoint
from tests import ROOT
from tests.engine.support import DEVICES, make_engine, random_prompt
from tests.models.support import CONFIGS, assert_logprobs_match, handed_over
from tests.models.unadopted import LAYOUTS
from tests.services.router import processors
from tests.services.worker.support import complete, growth, pair
from tests.support.oracle import greedy_tokens

pytestmark = pytest.mark.slow

TP = "--tensor-parallel-size"
SMALL = ("--dtype", "float32", "--max-model-len", 128, "--max-num-seqs", 2, "--speculate", "off")
SMALL += ("--max-num-batched-tokens", 64, "--num-blocks", 64, "--kv-connector", "zmq")


def checked_turn(cluster, model, prompt, tolerance):
    """The reply's tokens, which are transformers', and how many of the prompt's were cached."""
    answer = complete(cluster, prompt, 12, logprobs=0)
    tokens, scores = (answer["choices"][0][name] for name in ("token_ids", "logprobs"))
    assert_logprobs_match(model, prompt, tokens, scores["token_logprobs"], tolerance)
    return tokens, answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "case", [case for case in [*CONFIGS, *LAYOUTS] if " " not in case] + ["falcon 40B", "opt 350m"]
)
def test_two_turns_from_one_rank_to_two(saved, tmp_path, monkeypatch, case, device):
    model, tolerance = saved(case), 2e-4 if device == "cpu" else 1e-3
    processors.install(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}", prepend=os.pathsep)
    with pair(model, (TP, 1), (TP, 2), (*SMALL, "--device", device)) as cluster:
        with growth(cluster, cluster.decode) as grown:
            first = random_prompt(70, 0)
            reply, cached = checked_turn(cluster, model, first, tolerance)
            assert cached == 0
            _, cached = checked_turn(cluster, model, first + reply + [1, 2] * 10, tolerance)
            assert cached > len(first) - 32  # all but its last two blocks
            checked_turn(cluster, model, random_prompt(9, 1), tolerance)
        assert grown["prefill_tokens"] == 0

        # The check above can fail: it notices the loss of any one tensor of the state.
        for tensor in range(len(make_engine(model, num_blocks=64).model.runner.rank.cache.tensors)):
            fault = {"qualname": "ship_zeros", "kwargs": {"tensor": tensor}}
            complete(cluster, [1, 2], 1, logits_processors=[fault])
            with pytest.raises(AssertionError, match=r"not close|other tokens"):
                checked_turn(cluster, model, random_prompt(40, 2 + tensor), tolerance)


@pytest.mark.parametrize(
    "case", ["gpt_oss", "llama4_text", "minimax_m2", "qwen3_5_moe_text", "jamba", "opt 350m"]
)
def test_two_turns_from_two_stages_to_two_ranks_with_default_speculation(saved, case):
    model, prompt = saved(case), random_prompt(70, 0)
    stages, flags = ("--pipeline-parallel-size", 2), (*SMALL, "--speculate", "auto")
    with pair(model, stages, (TP, 2), flags) as cluster:
        with growth(cluster, cluster.decode) as grown:
            reply, _ = checked_turn(cluster, model, prompt, 2e-4)
            assert checked_turn(cluster, model, prompt + reply + [1, 2] * 10, 2e-4)[1] >= 48
        assert grown["prefill_tokens"] == 0


def test_whole_experts_on_each_rank(saved):
    model, prompt = saved("qwen3_moe"), random_prompt(70, 0)
    (choice,) = handed_over(model, [prompt], (1, 2), "off", "--enable-expert-parallel")
    assert_logprobs_match(model, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])


@pytest.mark.parametrize("model", ["openai-community/gpt2", "EleutherAI/pythia-70m"])
def test_real_weights_from_two_ranks_to_three(model):
    tokenizer = AutoTokenizer.from_pretrained(fetch_checkpoint(model, weights=True).folder)
    texts = ["The capital of France is", "A relay team passes a baton from runner to runner. " * 3]
    for text, choice in zip(texts, handed_over(model, texts, (2, 3), "ngram"), strict=True):
        expected = greedy_tokens(model, tokenizer.encode(text), 20)
        assert (choice["token_ids"], choice["text"]) == (expected, tokenizer.decode(expected))
