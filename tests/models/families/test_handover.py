"""Each family through separate processes, from one degree of tensor parallelism to another."""

import pytest
from transformers import AutoTokenizer

from baton.models.loading.hub import fetch_checkpoint
from tests.engine.support import random_prompt
from tests.models.support import CONFIGS, assert_logprobs_match, handed_over
from tests.support.oracle import greedy_tokens

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", [case for case in CONFIGS if " " not in case] + ["falcon 40B"])
def test_random_weights_from_one_rank_to_two(saved, case):
    prompts = [random_prompt(70, 0), random_prompt(9, 1)]
    for prompt, choice in zip(
        prompts, handed_over(saved(case), prompts, (1, 2), "off"), strict=True
    ):
        values = choice["logprobs"]["token_logprobs"]
        assert_logprobs_match(saved(case), prompt, choice["token_ids"], values)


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
