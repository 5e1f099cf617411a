"""Qwen3-Next and Qwen3.5 in other forms than those that every family is tested in."""

from functools import partial

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.engine.support import generate, make_engine, random_prompt, request
from tests.models.quantization.formats import eight_bits, write
from tests.models.support import assert_logprobs_match, config_of, save_random

VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
PROMPTS = [random_prompt(length, length) for length in (90, 5)]


def assert_matches(model, reference=None, **settings):
    engine = make_engine(model, max_num_batched_tokens=70, **settings)
    given = generate(engine, *(request(prompt, 20, logprobs=0) for prompt in PROMPTS))
    for prompt, answer in zip(PROMPTS, given, strict=True):
        values = [score.value for score in answer.logprobs]
        assert_logprobs_match(reference or model, prompt, answer.tokens, values)


def test_the_text_model_beside_a_vision_tower_with_stacked_experts(tmp_path):
    text = config_of("qwen3_5_moe_text").to_dict()
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=VISION)
    save_random(tmp_path, config, AutoModelForImageTextToText, save_original_format=False)
    stored = load_file(tmp_path / "model.safetensors")
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in stored
    assert_matches(tmp_path)


@pytest.mark.slow
def test_the_published_fp8_layout(tmp_path):
    """Scales by block, a module for each expert, and rates, router and gates left as they are."""
    text = config_of("qwen3_5_moe_text").to_dict()
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=VISION)
    model = save_random(tmp_path / "whole", config, AutoModelForImageTextToText)
    layer = "model.language_model.layers.0"
    left = ["lm_head", f"{layer}.linear_attn.in_proj_a", f"{layer}.mlp.shared_expert_gate"]
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_per_tensor": False}
    fp8 |= {"act_per_tensor": False, "weight_block_size": [16, 16], "modules_to_not_convert": left}
    writer = partial(eight_bits, block=(16, 16), name="weight_scale_inv")
    quantized, plain = write(model, tmp_path, fp8, writer, r".*language.*(_proj|in_proj_(qkv|z))")
    stored = load_file(quantized / "model.safetensors")
    assert f"{layer}.mlp.experts.0.up_proj.weight_scale_inv" in stored
    assert_matches(quantized, plain)


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text"])
def test_fp8_at_load_leaves_the_rates_as_they_are(saved, tmp_path, family):
    model = saved(family)
    plain = write(model, tmp_path, {}, eight_bits, r".*(_proj|in_proj_(qkv|z|qkvz))")[1]
    assert_matches(model, plain, quantization="fp8")
