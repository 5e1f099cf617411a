"""Mixtures of experts as their makers publish them: wrappers, config keys and FP8."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, Llama4Config

from baton.models.loading.hub import fetch_checkpoint
from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.engine.support import generate, make_engine, random_prompt, request
from tests.models.cases.experts import CONFIGS, YARN
from tests.models.families.test_families import SMALL, logprobs
from tests.models.quantization.formats import FORMATS, eight_bits, write
from tests.models.support import (
    assert_logprobs_match,
    assert_matches_transformers,
    config_of,
    edit_json,
    handed_over,
    save_random,
)

MINIMAX = {
    "auto_map": {"AutoModelForCausalLM": "modeling_minimax_m2.MiniMaxM2ForCausalLM"},
    "attn_type_list": [1, 1],
    "rope_theta": 300,
    "rotary_dim": 16,
    "scoring_func": "sigmoid",
    "shared_intermediate_size": 0,
    "use_qk_norm": True,
}


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda case: shutil.copytree(saved(case), tmp_path / "copy")


def test_minimax_with_its_makers_keys(saved, copy_of):
    model = copy_of("minimax_m2")
    edit_json(model / "config.json", ["rope_parameters", "partial_rotary_factor"], **MINIMAX)
    assert torch.equal(logprobs(model), logprobs(saved("minimax_m2")))


@pytest.mark.slow
def test_llama_4_with_a_vision_tower_runs_as_text(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "vision_output_dim": 16}
    vision |= {"projector_input_dim": 16, "projector_output_dim": 16}
    config = Llama4Config(text_config=config_of("llama4_text").to_dict(), vision_config=vision)
    model = save_random(tmp_path, config, AutoModelForImageTextToText)
    stored = load_file(model / "model.safetensors")
    assert "language_model.model.layers.0.feed_forward.experts.gate_up_proj" in stored
    assert_matches_transformers(make_engine(model, **SMALL), model)


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("minimax_m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("minimax_m2", {"scoring_func": "softmax"}, "scoring_func softmax"),
        ("minimax_m2", {"shared_intermediate_size": 32}, "shared_intermediate_size 32"),
        ("glm4_moe", {"n_group": 5}, "n_group 5"),
        ("glm4_moe", {"topk_group": 1, "num_experts_per_tok": 4}, "topk_group 1 leaves fewer"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha 1.0"),
        ("gpt_oss", {"swiglu_limit": 0.0}, "swiglu_limit 0.0"),
        ("llama4_text", {"rope_parameters": YARN}, "'yarn' is not supported with use_qk_norm"),
    ],
)
def test_what_cannot_run_is_refused_by_name(copy_of, case, change, named):
    model = copy_of(case)
    edit_json(model / "config.json", **change)
    with pytest.raises(SetupError, match=named):
        load_spec(model)


def test_a_selection_bias_is_not_rounded_to_the_models_type(copy_of):
    """Published ones differ in their last digits. In bfloat16 these would all be equal."""
    file = copy_of("glm4_moe") / "model.safetensors"
    tensors, name = load_file(file), "model.layers.1.mlp.gate.e_score_correction_bias"
    before = logprobs(file.parent, dtype="bfloat16")
    save_file(tensors | {name: tensors[name] + 512}, file)
    assert torch.equal(logprobs(file.parent, dtype="bfloat16"), before)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["glm4_moe", "minimax_m2"])
def test_fp8_blocks(saved, tmp_path, case):
    modules = r".*(_proj|\.w\d)"  # routers are published in 16 or 32 bits
    model, plain = write(saved(case), tmp_path, *FORMATS["fp8 by block"], modules)
    if case == "minimax_m2":
        config = FORMATS["fp8 by block"][0] | {"fmt": "float8_e4m3fn"}  # as its maker spells it
        edit_json(model / "config.json", quantization_config=config)
    assert any("experts.0." in n and "scale" in n for n in load_file(model / "model.safetensors"))
    assert_matches_transformers(make_engine(model, **SMALL), plain)


def test_stacked_experts_in_fp8(saved, tmp_path):
    model, plain = (shutil.copytree(saved("granitemoe"), tmp_path / name) for name in "ab")
    stored, expanded = (load_file(folder / "model.safetensors") for folder in (model, plain))
    for name in [name for name in stored if name.endswith("put_linear.weight")]:
        tensors, weights = zip(*(eight_bits(name, each) for each in stored[name]), strict=True)
        stored[name] = torch.stack([each["weight"] for each in tensors])
        stored[f"{name}_scale"] = torch.stack([each["weight_scale"] for each in tensors])
        expanded[name] = torch.stack(weights)
    save_file(stored, model / "model.safetensors")
    save_file(expanded, plain / "model.safetensors")
    edit_json(model / "config.json", quantization_config=FORMATS["fp8 by channel"][0])
    torch.testing.assert_close(logprobs(model), logprobs(plain))


@pytest.mark.slow
@pytest.mark.parametrize("case", CONFIGS)
def test_fp8_at_load_rounds_each_output_of_each_expert(saved, copy_of, case):
    file, is_transposed = copy_of(case) / "model.safetensors", case in ("gpt_oss", "llama4_text")
    tensors = load_file(file)
    for name, weight in tensors.items():
        if re.search(r"(_proj|_linear|\.w\d)(\.weight)?$", name):
            for matrix in [weight] if weight.ndim == 2 else weight.mT if is_transposed else weight:
                matrix.copy_(eight_bits(name, matrix)[1])
    save_file(tensors, file)
    rounded = logprobs(saved(case), quantization="fp8")
    torch.testing.assert_close(rounded, logprobs(file.parent), atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("case", CONFIGS)
def test_drafting_for_itself_changes_no_token(saved, case):
    model, asked = saved(case), request(random_prompt(30, 3), 30)
    engine = make_engine(model, speculate="draft", draft_model=str(model), draft_tokens=3, **SMALL)
    assert generate(engine, asked)[0].tokens == generate(make_engine(model), asked)[0].tokens
    assert engine.load().accepted_tokens > 15


@pytest.mark.slow
def test_a_norm_across_heads_with_more_ranks_than_kv_heads(saved):
    model, prompt = saved("minimax_m2"), random_prompt(70, 0)
    (choice,) = handed_over(model, [prompt], (1, 3), "off", "--enable-expert-parallel")
    assert_logprobs_match(model, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])


@pytest.mark.slow
def test_the_real_weights_of_granite():
    model = fetch_checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct", weights=True).folder
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.encode("The capital of France is")
    (answer,) = generate(
        make_engine(model, max_model_len=64, **SMALL), request(prompt, 8, logprobs=0)
    )
    assert "Paris" in tokenizer.decode(answer.tokens)
    assert_logprobs_match(model, prompt, answer.tokens, [each.value for each in answer.logprobs])


def test_scouts_ten_million_positions_are_served_only_on_request(copy_of):
    edit_json((model := copy_of("llama4_text")) / "config.json", max_position_embeddings=10 * 2**20)
    assert (load_spec(model).default_context, load_spec(model).context) == (2**20, 10 * 2**20)
