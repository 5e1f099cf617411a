"""Qwen3-Next and Qwen3.5 against transformers. The engine's tests cover their cache and ranks."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.engine.support import DEVICES, generate, make_engine, random_prompt, request
from tests.models.quantization.formats import eight_bits, write
from tests.models.support import COMMON, HYBRID, assert_logprobs_match
from tests.support.checkpoints import save_byte_tokenizer

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERTS |= {"shared_expert_intermediate_size": 48}
CONFIGS = {
    "qwen3_next": HYBRID | EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [1]},
    "qwen3_5_text": HYBRID | {"attention_bias": True, "tie_word_embeddings": True},
    "qwen3_5_moe_text": HYBRID | EXPERTS,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
PROMPTS = [random_prompt(length, length) for length in (90, 5)]


def save(model, folder, **options):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = 0.15 * torch.randn_like(parameter)
        parameter.data = parameter.data + noise if parameter.ndim == 1 else noise
        if name.endswith("A_log"):  # a slow decay, or a wrong state would soon be forgotten
            parameter.data.uniform_(-5, -2)
    model.save_pretrained(folder, **options)
    save_byte_tokenizer(folder)
    return folder


def causal_lm(family):
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **COMMON | CONFIGS[family])
    )


def assert_matches(model, reference=None, **settings):
    engine = make_engine(model, max_num_batched_tokens=70, **settings)
    given = generate(engine, *(request(prompt, 20, logprobs=0) for prompt in PROMPTS))
    for prompt, answer in zip(PROMPTS, given, strict=True):
        values = [score.value for score in answer.logprobs]
        assert_logprobs_match(reference or model, prompt, answer.tokens, values)
    return engine


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", CONFIGS)
def test_each_family(tmp_path, family, device):
    engine = assert_matches(save(causal_lm(family), tmp_path), device=device)
    assert bool(engine.model.runner.rank.graphs.buckets) == (device == "cuda")


def test_the_text_model_beside_a_vision_tower_with_stacked_experts(tmp_path):
    text = COMMON | CONFIGS["qwen3_5_moe_text"]
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=VISION)
    save(AutoModelForImageTextToText.from_config(config), tmp_path, save_original_format=False)
    stored = load_file(tmp_path / "model.safetensors")
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in stored
    assert_matches(tmp_path)


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text"])
def test_fp8_at_load_leaves_the_rates_as_they_are(tmp_path, family):
    model = save(causal_lm(family), tmp_path / "model")
    plain = write(model, tmp_path, {}, eight_bits, r".*(_proj|in_proj_(qkv|z|qkvz))")[1]
    assert_matches(model, plain, quantization="fp8")
