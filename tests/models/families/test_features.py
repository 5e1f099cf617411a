"""Every family with the features that docs/models.md promises it, several at once."""

import pytest

from tests.engine.support import generate, make_engine, random_prompt, request
from tests.models.support import CONFIGS, assert_logprobs_match, prompt_logprobs
from tests.models.unadopted import LAYOUTS

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("case", [*CONFIGS, *LAYOUTS])]

SMALL = {"max_num_batched_tokens": 40, "max_num_seqs": 4, "max_model_len": 96}


def test_drafts_and_choices_after_a_prefix_from_the_host_tier(saved, case):
    model, prompt = saved(case), [token % 3 for token in random_prompt(70, 0)]
    settings = {"speculate": "ngram", "num_blocks": 14, "host_cache_gb": 0.02}
    engine = make_engine(model, **SMALL | settings)
    generate(engine, request(prompt, 1))
    for seed in range(1, 25):
        generate(engine, request(random_prompt(70, seed), 1))

    # With only three tokens, n-grams always have something to draft, and are often wrong.
    bias = {"logit_bias": dict.fromkeys(prompt, 20.0)}
    asked = request(prompt, 12, n=2, **bias)
    (answer,) = generate(engine, asked)
    assert answer.outputs[0].cached_tokens >= 48
    assert engine.load().host_hit_tokens
    assert engine.load().drafted_by_position[0]
    assert answer.choices == generate(make_engine(model, **SMALL), asked)[0].choices

    prompt += answer.tokens
    (answer,) = generate(engine, request(prompt, 4, logprobs=0))
    values = [score.value for score in answer.logprobs]
    assert_logprobs_match(model, prompt, answer.tokens, values)


def test_fp8_weights_and_kv_in_bfloat16_stay_near_float32(saved, case):
    rounded = prompt_logprobs(
        saved(case), dtype="bfloat16", quantization="fp8", kv_cache_dtype="fp8"
    )
    assert 0 < (rounded - prompt_logprobs(saved(case))).abs().mean() < 0.3


def test_dummy_weights_with_room_for_adapters(saved, case):
    lora = {"enable_lora": True, "enable_expert_lora": True, "max_loras": 1}
    settings = {"load_format": "dummy", "speculate": "auto", "quantization": "fp8"}
    assert prompt_logprobs(saved(case), **lora | settings).isfinite().all()
