"""Each family against transformers in float32, on random weights."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Gemma3Config

from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.engine.support import DEVICES, generate, make_engine, random_prompt, request
from tests.models.cases.attention import LONG_ROPE
from tests.models.support import (
    CONFIGS,
    assert_logprobs_match,
    assert_matches_transformers,
    config_of,
    edit_json,
    save_random,
)
from tests.models.support import prompt_logprobs as logprobs
from tests.support.oracle import reference_model

SMALL = {"max_num_batched_tokens": 40, "num_blocks": 40, "max_num_seqs": 2}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda case: shutil.copytree(saved(case), tmp_path / "copy")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CONFIGS)
def test_logits_match_transformers(saved, case, device):
    engine = make_engine(saved(case), device=device, ahead=device == "cpu", **SMALL)
    assert_matches_transformers(engine, saved(case))
    assert bool(engine.model.runner.rank.graphs.buckets) == (device == "cuda")
    counted = reference_model(str(saved(case))).num_parameters()
    assert 0.65 * counted < engine.model.spec.parameter_count <= counted


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["gemma3_text", "bloom"])
def test_bfloat16_stays_near_float32(saved, case, device):
    rounded = logprobs(saved(case), dtype="bfloat16", device=device, ahead=False)
    assert 0 < (rounded - logprobs(saved(case))).abs().mean() < 0.05


@pytest.mark.parametrize("case", ["mistral", "gpt2", "bloom", "opt 350m"])
def test_drafting_for_itself_changes_no_token(saved, case):
    asked, model = request(random_prompt(30, 3), 20), saved(case)
    engine = make_engine(model, speculate="draft", draft_model=str(model), draft_tokens=3, **SMALL)
    assert generate(engine, asked)[0].tokens == generate(make_engine(model), asked)[0].tokens
    assert engine.load().accepted_tokens > 10


# As their makers publish them: without the keys that transformers now writes, and with these.
OLD_SPELLINGS = {
    "qwen2": {"rope_theta": 300.0, "rope_scaling": None},
    "qwen3_moe": {"rope_theta": 1e4, "num_experts": 7},
    "phi3": {
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "su"} | {k: LONG_ROPE[k] for k in ("short_factor", "long_factor")},
        "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
    },
    "gemma2": {"rope_theta": 1e4, "hidden_act": "gelu_pytorch_tanh"},
    "gemma3_text": {
        "rope_theta": 5e4,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 2,
    },
    "gpt_neox": {"rotary_emb_base": 300, "rotary_pct": 0.5},
    "falcon": {"rope_theta": 1e4},
    "bloom": {"n_embed": 96, "num_attention_heads": 6},
}


@pytest.mark.parametrize("case", OLD_SPELLINGS)
def test_an_old_spelling_is_the_same_model(saved, copy_of, case):
    new = [
        "rope_parameters",
        "layer_types",
        "dtype",
        "_sliding_window_pattern",
        "num_local_experts",
    ]
    new += ["hidden_size", "n_head"] if case == "bloom" else []
    model = copy_of(case)
    edit_json(model / "config.json", new, torch_dtype="float32", **OLD_SPELLINGS[case])
    assert torch.equal(logprobs(model), logprobs(saved(case)))


@pytest.mark.parametrize(("case", "prefix"), [("gpt2", "transformer."), ("opt", "model.")])
def test_weights_saved_with_no_head_in_torchs_old_format(saved, copy_of, case, prefix):
    file = copy_of(case) / "model.safetensors"
    bare = {name.removeprefix(prefix): tensor for name, tensor in load_file(file).items()}
    torch.save(bare, file.with_name("pytorch_model.bin"), _use_new_zipfile_serialization=False)
    file.unlink()
    assert torch.equal(logprobs(file.parent), logprobs(saved(case)))


def test_gemma_3_with_a_vision_tower_runs_as_text(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = config_of("gemma3_text").to_dict()
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = save_random(tmp_path, config)
    assert_matches_transformers(make_engine(model, **SMALL), model)


def test_yarn_added_to_a_config_lengthens_its_context(copy_of):
    model = copy_of("qwen3")
    changes = {"max_position_embeddings": 32, "rope_scaling": YARN}
    edit_json(model / "config.json", ["rope_parameters"], **changes)
    engine = make_engine(model, **SMALL)
    assert engine.model.context == 128
    assert_matches_transformers(engine, model)


def test_dynamic_rope_scales_for_the_servers_context_and_that_is_in_the_fingerprint(copy_of):
    model = copy_of("mistral")
    scaling = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    edit_json(model / "config.json", rope_parameters=scaling, max_position_embeddings=104)
    engines = [make_engine(model, max_model_len=n, **SMALL) for n in (None, 99, 200, 300)]
    assert engines[0].model.context == 104
    assert_matches_transformers(engines[0], model)
    fingerprints = [engine.model.fingerprint for engine in engines]
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 3

    prompt = random_prompt(199, 0)  # transformers scales for the length of the text
    (answer,) = generate(engines[2], request(prompt, 1, logprobs=0, prompt_logprobs=0))
    scores = answer.outputs[0].prompt_logprobs + answer.logprobs
    assert_logprobs_match(model, prompt, answer.tokens, [score.value for score in scores])
    with pytest.raises(SetupError, match="beyond the model's limit of 416"):
        make_engine(model, max_model_len=417)


def test_long_rope_has_one_regime_a_server_and_it_is_in_the_fingerprint(saved):
    model = saved("phi3")
    default, short, long = (make_engine(model, max_model_len=n, **SMALL) for n in (None, 99, 300))
    assert default.model.context == 128
    assert default.model.fingerprint == short.model.fingerprint != long.model.fingerprint
    assert_matches_transformers(long, model, length=210)


def test_kv_scales_fold_in_after_the_head_norm(saved, copy_of):
    """Float8 rounds alike at every power of two, so such scales must change next to nothing."""
    file = copy_of("qwen3") / "model.safetensors"
    names = [f"model.layers.{i}.self_attn.{plane}_scale" for i in range(2) for plane in "kv"]
    save_file(load_file(file) | {name: torch.tensor(0.25) for name in names}, file)
    scaled, plain = (logprobs(m, kv_cache_dtype="fp8") for m in (file.parent, saved("qwen3")))
    assert 0 < (scaled - plain).abs().mean() < 0.03


OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}}


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("qwen2", OWN_CODE, "needs remote code .modeling_own"),
        ("phi3", OWN_CODE, "needs remote code"),
        ("qwen2", OWN_CODE | {"model_type": "own"}, "needs remote code"),
        ("qwen2", {"model_type": "vit"}, "'vit' is not supported"),
        ("qwen3", {"architectures": ["Qwen3ForQuestionAnswering"]}, "ForQuestionAnswering"),
        ("qwen3", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("qwen2", {"is_causal": False}, "is_causal"),
        ("qwen2", {"auto_map": {"AutoModel": "modeling_own.OwnModel"}}, "remote code"),
        ("mixtral", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("mistral", {"sliding_window": 0}, "sliding_window 0"),
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ("mistral", {"rope_parameters": {"rope_type": "proportional"}}, "proportional"),
        ("mistral", {"num_key_value_heads": 3}, "not a multiple"),
        ("mistral", {"hidden_size": "wide"}, "config.json is not valid"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("mixtral", {"num_experts_per_tok": 5}, "there are 4 experts"),
        ("mixtral", {"hidden_act": "mish"}, "mish"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate False"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type sigmoid"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "quick_gelu"}, "quick_gelu"),
        ("opt", {"do_layer_norm_before": False}, "do_layer_norm_before"),
        ("opt", {"word_embed_proj_dim": 32}, "word_embed_proj_dim 32"),
        ("phi", {"qk_layernorm": True}, "qk_layernorm"),
        ("gpt_bigcode", {"add_cross_attention": True}, "add_cross_attention"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
    ],
)
def test_what_cannot_run_is_refused_by_name(copy_of, case, change, named):
    model = copy_of(case)
    edit_json(model / "config.json", **change)
    with pytest.raises(SetupError, match=named):
        load_spec(model)


def test_gemma_is_refused_in_float16(saved):
    with pytest.raises(SetupError, match="gemma2 overflows in --dtype float16"):
        make_engine(saved("gemma2"), dtype="float16")


def test_a_draft_with_too_few_learned_positions_is_refused(saved):
    with pytest.raises(SetupError, match="512 positions, and the context is 2048"):
        make_engine(saved("bloom"), speculate="draft", draft_model=str(saved("gpt2")))


def test_specs_load_without_torch(saved):
    code = """if True:
        import pathlib, sys
        from baton.services.common.no_torch import keep_torch_out
        keep_torch_out()
        from baton.models.registry import load_spec
        print([load_spec(pathlib.Path(folder)).parameter_count for folder in sys.argv[1:]])"""
    folders = [saved(case) for case in CONFIGS]
    printed = subprocess.check_output([sys.executable, "-c", code, *folders], text=True)
    assert printed.strip() == str([load_spec(folder).parameter_count for folder in folders])


def test_shards_of_pytorch_model_bin_and_a_body_with_no_prefix(saved, copy_of):
    model = copy_of("qwen3")
    tensors = load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    files = {name.removeprefix("model."): f"part-{len(name) % 2}.bin" for name in tensors}
    for file in set(files.values()):
        torch.save({n: tensors[f"model.{n}"] for n in files if files[n] == file}, model / file)
    (model / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert torch.equal(logprobs(model), logprobs(saved("qwen3")))
    (model / "part-0.bin").write_bytes(b"version https://git-lfs")
    with pytest.raises(SetupError, match="cannot read the weights"):
        make_engine(model)


def test_a_stored_head_counts_though_the_config_ties_it(copy_of):
    file = copy_of("qwen3") / "model.safetensors"
    tensors = load_file(file)
    head = tensors["model.embed_tokens.weight"].flip(0)
    save_file(tensors | {"lm_head.weight": head}, file, {"format": "pt"})
    assert_matches_transformers(make_engine(file.parent, **SMALL), file.parent)
