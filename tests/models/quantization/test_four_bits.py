"""bitsandbytes, NVFP4 and MXFP4. `test_formats` has what they share with the other formats."""

import json
import math
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.kernels.cpu import compiler
from baton.kernels.linear.quantized import dense
from baton.models.loading.store import WeightStore
from baton.models.quantization.rounding import round_to
from baton.models.quantization.scheme import NF4
from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.engine.support import generate, make_engine, request
from tests.models.lora.adapters import assert_matches_peft, generate_adapted, save_adapter
from tests.models.quantization.formats import (
    BNB,
    FORMATS,
    MODELOPT,
    QUARK,
    QUARK_MXFP4,
    bitsandbytes,
    compressed,
    eight_bits,
    fp4,
    write,
)
from tests.models.quantization.makers import MAKERS
from tests.models.quantization.test_formats import PROMPT, Q, assert_matches
from tests.models.support import edit_json
from tests.support.checkpoints import save_tiny_llama

AT_LOAD = {"quantization": "bitsandbytes"}
UNNESTED = partial(bitsandbytes, nested=False)


@pytest.mark.parametrize(("case", "name"), [("mixtral", "nf4"), ("mixtral", "modelopt nvfp4")])
def test_experts(saved, tmp_path, case, name):
    assert_matches(*write(saved(case), tmp_path, *FORMATS[name]))


@pytest.mark.parametrize("inner", [96, 100])
def test_rows_that_fill_no_whole_blocks(tmp_path, inner):
    source = save_tiny_llama(tmp_path / "source", intermediate_size=inner)
    assert_matches(*write(source, tmp_path, *FORMATS["nf4"]))


def test_modelopt_with_two_formats_and_a_config_file_of_its_own(tiny_model, tmp_path):
    def writer(module, weight):
        return (fp4 if module.endswith(("up_proj", "q_proj")) else eight_bits)(module, weight)

    model, plain = write(tiny_model, tmp_path, None, writer)
    layers = {Q: {"quant_algo": "NVFP4", "group_size": 16}, "others": {"quant_algo": "FP8"}}
    config = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (model / "hf_quant_config.json").write_text(json.dumps(config))
    assert_matches(model, plain)


def test_modelopt_that_left_the_weights_alone(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "m")
    config = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (model / "hf_quant_config.json").write_text(json.dumps(config))
    assert_matches(model, tiny_model)


@pytest.mark.skipif(not compiler.is_supported(), reason="needs the CPU's kernels")
@pytest.mark.parametrize(
    ("name", "bits"),
    [(None, 4.5), ("nf4", 4.6), ("nvfp4", 4.7), ("quark mxfp4", 4.5), ("bnb int8", 8.2)],
)
def test_a_cpu_keeps_the_weights_packed(tmp_path, monkeypatch, name, bits):
    """Whatever the type of the activations, and with their scales."""
    held, get = {}, WeightStore.get
    monkeypatch.setattr(WeightStore, "get", lambda *each: held.setdefault(each[1], get(*each)))
    model = save_tiny_llama(tmp_path / "source", hidden_size=256, intermediate_size=256)
    if name:
        model, _ = write(model, tmp_path, *FORMATS[name])
    make_engine(model, dtype="float32", **{} if name else AT_LOAD)
    layers = [panels for key, each in held.items() if "_proj" in key for panels in each]
    tensors = [t for panels in layers for t in vars(panels).values() if torch.is_tensor(t)]
    weights = sum(math.prod(panels.shape) for panels in layers)
    assert bits - 0.5 < 8 * sum(t.nbytes for t in tensors if t.ndim > 1) / weights <= bits


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt2", "phi3", "qwen2_moe", "deepseek_v3", "qwen3_next"])
def test_other_families_as_transformers_quantises_them(saved, tmp_path, case):
    assert_matches(*MAKERS["bitsandbytes NF4"](saved(case), tmp_path))


@pytest.mark.slow
def test_qlora_against_peft_on_the_layers_of_bitsandbytes(tiny_model, tmp_path, monkeypatch):
    model, _ = MAKERS["bitsandbytes NF4"](tiny_model, tmp_path)
    # On a processor that can, it would multiply in bfloat16.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    adapter = save_adapter(model, tmp_path / "adapter")
    engine = make_engine(model, enable_lora=True)
    (answer,) = generate_adapted(engine, request(PROMPT, 8, adapter=adapter, logprobs=0))
    assert_matches_peft(model, adapter, PROMPT, answer.tokens, [s.value for s in answer.logprobs])


def test_the_flag_rounds_to_nf4_and_has_its_own_fingerprint(tiny_model, tmp_path):
    assert_matches(tiny_model, write(tiny_model, tmp_path, {}, UNNESTED)[1], **AT_LOAD)
    flags = {}, AT_LOAD, {"quantization": "fp8"}
    assert len({make_engine(tiny_model, **flag).model.fingerprint for flag in flags}) == 3
    spec = load_spec(tiny_model)
    assert spec.weight_bytes("auto", "bitsandbytes") < spec.weight_bytes("auto", "fp8")


def test_the_flag_leaves_alone_what_a_checkpoint_of_bitsandbytes_left_out(tiny_model, tmp_path):
    assert_matches(*write(tiny_model, tmp_path, *FORMATS["nf4"], r".*\.(q|up)_proj"), **AT_LOAD)


@pytest.mark.slow
def test_the_flag_gives_the_weights_that_bitsandbytes_does():
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(300, 576, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    weight[7] = 0
    theirs = functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4"))
    assert torch.equal(dense(round_to(NF4, weight)), theirs)


def test_random_weights_are_rounded_by_the_flag_or_the_config(tiny_model, tmp_path):
    def first_logprob(model, **flag):
        engine = make_engine(model, load_format="dummy", **flag)
        return generate(engine, request(PROMPT, 1, logprobs=0))[0].logprobs[0].value

    config = shutil.copytree(tiny_model, tmp_path / "m") / "config.json"
    plain, flagged = first_logprob(tiny_model), first_logprob(tiny_model, **AT_LOAD)
    assert 0 < abs(flagged - plain) < 0.5
    edit_json(config, quantization_config=BNB)
    assert first_logprob(config.parent) == flagged
    edit_json(config, quantization_config=MODELOPT)
    assert 0 < abs(first_logprob(config.parent) - plain) < 0.5


def quark(**weight):
    return QUARK | {"global_quant_config": {"weight": QUARK_MXFP4 | weight}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "neither load_in_4bit nor load_in_8bit"),
        (BNB | {"bnb_4bit_quant_type": "af4"}, "bnb_4bit_quant_type 'af4'"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "quant_algo 'nvfp4_awq'"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "quantized_layers None"),
        (compressed("nvfp4-pack-quantized", type="float", num_bits=4, group_size=8), "size 8"),
        (quark(dtype="fp6_e2m3"), "dtype 'fp6_e2m3' in the weight of global_quant_config"),
        (quark(scale_format="e5m3"), "scale_format 'e5m3'"),
        (QUARK | {"export": {"weight_format": "fake_quantized"}}, "fake_quantized"),
        (QUARK | {"algo_config": [{"name": "rotation", "r4": True}]}, "r4 True"),
    ],
)
def test_other_configs_are_refused_by_name(tiny_model, tmp_path, config, named):
    copied = tmp_path / shutil.copy(tiny_model / "config.json", tmp_path)
    edit_json(copied, quantization_config=config)
    with pytest.raises(SetupError, match=named):
        load_spec(tmp_path)


STATE = "weight.quant_state.bitsandbytes__nf4"


def restated(**changes):
    def change(state):
        text = json.dumps(json.loads(bytes(state.tolist())) | changes)
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    return change


@pytest.mark.parametrize(
    ("name", "tensor", "change", "named"),
    [
        ("nf4", "weight", lambda t: t[:-1], "has 4094 of 4096 codes"),
        ("nf4", "weight.quant_map", lambda t: t.flip(0), "not the table of nf4"),
        ("nf4", "weight.absmax", lambda t: t[1:], r"absmax .* is \[63\], not \[64\]"),
        ("nf4", "weight.nested_absmax", lambda t: t / 0, "a scale that is not a number"),
        ("nf4", STATE, lambda t: t[:-1], "holds no JSON object"),
        ("nf4", STATE, restated(shape=[32, 128]), r"was \[32, 128\] before"),
        ("nf4", STATE, restated(blocksize=0), "blocksize 0"),
        ("nf4", STATE, lambda _: None, "neither a quant_state"),
        ("bnb int8", "weight_format", lambda t: t + 2, "save the model again"),
        ("nvfp4", "weight_global_scale", lambda t: t * 0, "not one positive number"),
        ("nvfp4", "weight_scale", lambda t: t[:, :3], "fits no scheme"),
        ("nvfp4", "weight_scale", lambda t: t.float(), "neither NVFP4 nor MXFP4"),
        ("modelopt nvfp4", "weight_scale_2", lambda _: None, "lack .*weight_scale_2"),
        ("modelopt nvfp4", "pre_quant_scale", lambda _: torch.ones(64), "pre_quant_scale is not"),
        ("quark mxfp4", "weight_scale", lambda t: t | 255, "a scale that is not a number"),
    ],
)
def test_damaged_tensors_are_refused_by_name(tiny_model, tmp_path, name, tensor, change, named):
    model, _ = write(tiny_model, tmp_path, *FORMATS[name], Q)
    tensors = load_file(model / "model.safetensors")
    tensors[f"{Q}.{tensor}"] = change(tensors.get(f"{Q}.{tensor}"))
    kept = {key: each.contiguous() for key, each in tensors.items() if each is not None}
    save_file(kept, model / "model.safetensors")
    with pytest.raises(SetupError, match=named):
        make_engine(model)
