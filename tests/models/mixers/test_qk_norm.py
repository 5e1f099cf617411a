import pytest

from tests.engine.support import random_prompt
from tests.models.support import assert_logprobs_match, handed_over


@pytest.mark.slow
def test_a_norm_across_heads_counts_a_kv_head_once_though_two_ranks_hold_it(saved):
    model, prompt = saved("minimax_m2"), random_prompt(70, 0)
    (choice,) = handed_over(model, [prompt], (3, 1), "off")
    assert_logprobs_match(model, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
