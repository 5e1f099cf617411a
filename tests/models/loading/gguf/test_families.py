"""Each architecture's GGUF file gives the log-probabilities of its dequantised checkpoint."""

import pytest
import torch
from transformers import AutoConfig

from tests.engine.support import random_prompt
from tests.models import cases
from tests.models.loading.gguf.support import round_checkpoint, write_gguf
from tests.models.support import (
    assert_logprobs_match,
    config_of,
    handed_over,
    prompt_logprobs,
    save_random,
)
from tests.support.oracle import reference_logits, reference_model

LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 128}
EXPERTS = {"mlp_only_layers": [], "norm_topk_prob": True, "moe_intermediate_size": 64}
SHARED = {"shared_expert_intermediate_size": 64, "moe_intermediate_size": 64}
GEMMA = {"query_pre_attn_scalar": 32}
# What differs from each family's usual case, which has switches that GGUF cannot express.
CHANGES = {
    "llama": {"rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True},
    "mixtral": {"sliding_window": None},
    "ministral3": {},
    "qwen2": {"use_sliding_window": False, "rope_parameters": YARN},
    "qwen3": {"use_sliding_window": False},
    "qwen2_moe": SHARED,
    "qwen3_moe": EXPERTS,
    "qwen3_next": EXPERTS | SHARED,
    "qwen3_5_text": {},
    "qwen3_5_moe_text": SHARED,
    "gemma2": GEMMA,
    "gemma3_text": GEMMA
    | {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]},
    "gemma4_text": {"hidden_size_per_layer_input": 32},
    "gemma4_text experts": {"moe_intermediate_size": 64},
    "phi": {},
    "phi3": {},
    "gpt_oss": {},
}
QUICK = ("llama", "qwen3_5_moe_text", "gemma3_text", "gpt_oss")


def type_of(name):
    """Projections of one product differ in type, as they do in most files."""
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")) and "mlp" in name:
        return "MXFP4"
    return "Q8_0" if any(each in name for each in ("v_proj", "up_proj", "w3", "head")) else "Q4_0"


def both_forms(case, tmp_path):
    if case in ("llama", "phi"):
        config = AutoConfig.for_model(case, **cases.COMMON | cases.GATED | CHANGES[case])
    else:
        config = config_of(case, **CHANGES[case])
    round_checkpoint(folder := save_random(tmp_path / "model", config), type_of)
    return folder, write_gguf(folder, tmp_path / "model.gguf", type_of)


def expected_logprobs(folder):
    reference_model(str(folder)).set_attn_implementation("eager")
    ids = random_prompt(60, 0)
    return reference_logits(folder, ids).log_softmax(-1)[range(59), ids[1:]]


@pytest.mark.parametrize(
    "case", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CHANGES]
)
def test_log_probabilities(case, tmp_path):
    folder, file = both_forms(case, tmp_path)
    torch.testing.assert_close(prompt_logprobs(file), expected_logprobs(folder), atol=2e-4, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("case", ["llama", "qwen3_moe"])
def test_packed_products_on_a_gpu(case, tmp_path):
    folder, file = both_forms(case, tmp_path)
    packed = prompt_logprobs(file, device="cuda", dtype="float16")
    assert (packed - expected_logprobs(folder)).abs().median() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3_5_moe_text", "gpt_oss"])
def test_from_one_rank_to_two(case, tmp_path):
    (folder, file), prompt = both_forms(case, tmp_path), random_prompt(70, 0)
    (choice,) = handed_over(file, [prompt], (1, 2), "off", "--max-model-len", 128)
    assert_logprobs_match(folder, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
