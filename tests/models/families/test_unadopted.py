"""Families whose checkpoints name their makers' code, which is never run."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.models.lora.files import resolve_adapter
from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.engine.support import DEVICES, make_engine, random_prompt, request
from tests.models.lora.adapters import generate_adapted
from tests.models.support import assert_matches_transformers, edit_json
from tests.models.unadopted import LAYOUTS
from tests.support.oracle import reference_model

SMALL = {"max_num_batched_tokens": 40, "num_blocks": 40, "max_num_seqs": 2}
MPT_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling_mpt.MPTForCausalLM"}}


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda case: shutil.copytree(saved(case), tmp_path / "copy")


def logprobs(model, adapter=None, **settings):
    asked = request(random_prompt(50, 0), 1, adapter=adapter, prompt_logprobs=0)
    (answer,) = generate_adapted(make_engine(model, **SMALL | settings), asked)
    return torch.tensor([score.value for score in answer.outputs[0].prompt_logprobs])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=pytest.mark.slow if " " in c else ()) for c in LAYOUTS]
)
def test_logits_match_an_equivalent_model(saved, case, device):
    engine = make_engine(saved(case), device=device, ahead=device == "cpu", **SMALL)
    assert_matches_transformers(engine, saved(case))
    assert bool(engine.model.runner.rank.graphs.buckets) == (device == "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["baichuan", "chatglm", "internlm2", "minicpm", "qwen"])
def test_an_adapter_equals_its_merge(saved, copy_of, tmp_path, case):
    """peft needs the makers' code for these modules, so the test merges the factors itself."""
    file = copy_of(case) / "model.safetensors"
    tensors, factors = load_file(file), {}
    torch.manual_seed(0)
    for name, weight in tensors.items():
        if weight.ndim == 2 and (".0." in name or ".1." in name):
            a, b = 0.1 * torch.randn(8, weight.shape[1]), 0.1 * torch.randn(len(weight), 8)
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            tensors[name] = weight + b @ a
    save_file(tensors, file)
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    adapted = logprobs(saved(case), resolve_adapter(str(tmp_path)), enable_lora=True)
    torch.testing.assert_close(adapted, logprobs(file.parent), atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["chatglm", "internlm2", "cohere", "gptj", "mpt", "opt 350m"])
def test_weights_rounded_to_fp8_stay_near(saved, case):
    rounded = logprobs(saved(case), quantization="fp8")
    assert 0 < (rounded - logprobs(saved(case))).abs().mean() < 0.2


@pytest.mark.parametrize(("case", "attention"), [("mpt", "attn"), ("cohere", "self_attn")])
def test_kv_scales_fold_into_a_clip_and_a_layer_norm(saved, copy_of, case, attention):
    """Float8 rounds alike at every power of two, so such scales must change next to nothing."""
    file = copy_of(case) / "model.safetensors"
    tensors = load_file(file)
    modules = {name.split(f".{attention}.")[0] for name in tensors if f".{attention}." in name}
    scales = {f"{module}.{attention}.kv_scale": torch.tensor(0.25) for module in modules}
    save_file(tensors | scales, file)
    scaled, plain = (logprobs(m, kv_cache_dtype="fp8") for m in (file.parent, saved(case)))
    assert 0 < (scaled - plain).abs().mean() < 0.03


def test_mpt_follows_the_alibi_bias_max_that_transformers_ignores(copy_of):
    """As in MPT-7B-StoryWriter, whose whole number for `clip_qkv` transformers refuses too."""
    model = copy_of("mpt")
    body = reference_model(str(model)).transformer
    body.build_mpt_alibi_tensor = functools.partial(body.build_mpt_alibi_tensor, alibi_bias_max=16)
    attention = {"alibi_bias_max": 16, "clip_qkv": 2, "softmax_scale": 0.2}
    edit_json(model / "config.json", attn_config=attention, **MPT_CODE)
    assert_matches_transformers(make_engine(model, **SMALL), model)


def test_the_code_is_not_run_even_if_it_is_trusted(saved):
    spec = load_spec(saved("qwen"), trust_remote_code=True)
    assert (spec.code_identity, spec.eos_ids, spec.context) == ("", (), 512)


def test_baichuan_13b_has_alibi_even_with_a_max_position_embeddings(copy_of):
    model = copy_of("baichuan 7B")
    edit_json(model / "config.json", hidden_size=5120)
    assert not load_spec(model).ropes


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("chatglm", {"position_encoding_2d": True}, "position_encoding_2d True"),
        ("chatglm", {"quantization_bit": 4}, "quantization_bit 4"),
        ("chatglm", {"pre_seq_len": 128}, "pre_seq_len 128"),
        ("chatglm", {"vision_config": {"patch_size": 14}}, "vision_config"),
        ("chatglm", {"rmsnorm": False}, "rmsnorm False is not supported in chatglm"),
        ("qwen", {"visual": {"layers": 48}}, "visual"),
        ("qwen", {"auto_map": {"AutoModelForCausalLM": "own.Own"}}, "needs remote code"),
        ("minicpm", {"num_experts": 8}, "num_experts 8"),
        ("minicpm", {"sparse_config": {"topk": 64}}, "sparse_config"),
        ("internlm2", {"architectures": ["InternLM2ForRewardModel"]}, "has no such task"),
        ("mpt", {"attn_config": {"prefix_lm": True}}, "prefix_lm True is not supported in mpt"),
        ("mpt", {"attn_config": {"alibi": False}}, "alibi False"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "qk_ln"),
        ("mpt", {"ffn_config": {"ffn_type": "mptglu"}}, "mptglu"),
        ("mpt", {"norm_type": "rmsnorm"}, "norm_type rmsnorm"),
        ("mpt", {"no_bias": False}, "no_bias"),
    ],
)
def test_what_cannot_run_is_refused_by_name(copy_of, case, change, named):
    model = copy_of(case)
    edit_json(model / "config.json", **change)
    with pytest.raises(SetupError, match=named):
        load_spec(model)
