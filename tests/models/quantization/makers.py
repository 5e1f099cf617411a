"""Quantised copies of a checkpoint, written and read back by each format's own package.

pip install --no-deps autoawq auto-gptq compressed-tensors loguru bitsandbytes
pip install nvidia-modelopt amd-quark  # in a copy of the environment. Quark needs a C++ compiler
"""

import importlib
import importlib.util
import shutil
import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from tests import ROOT
from tests.models.quantization.formats import (
    AWQ,
    FORMATS,
    GPTQ,
    copy_with,
    fp8_blocks,
    groups_of,
    round_groups,
    write,
)

GROUP = 64  # SmolLM2's widths are no multiples of 128


def part_of(package, *parts):
    """Skips the packages' `__init__`, which import much that no longer loads."""
    name = package
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    for part in parts:
        sys.modules.setdefault(
            name, importlib.util.module_from_spec(importlib.util.find_spec(name))
        )
        name += f".{part}"
    return importlib.import_module(name)


def linear_with(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear


def autoawq(source, folder):
    """Packed and unpacked by AutoAWQ. Weights are rounded to the nearest, with no search."""
    gemm = part_of("awq", "modules", "linear", "gemm")

    def writer(module, weight):
        _, scales, zeros, weight = round_groups(weight, groups_of(weight, GROUP), 4)
        layer = gemm.WQLinear_GEMM.from_linear(
            linear_with(weight), 4, GROUP, False, scales.T, zeros.T
        )
        weight = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP)
        return layer.state_dict(), weight.T

    return write(source, folder, AWQ | {"group_size": GROUP}, writer)


@torch.no_grad()
def autogptq(source, folder):
    """AutoGPTQ's algorithm with act-order, calibrated on the text of the licence."""
    solver = part_of("auto_gptq", "quantization", "gptq").GPTQ
    layers = part_of("auto_gptq", "nn_modules", "qlinear", "qlinear_cuda")
    model, inputs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, x, name=name: inputs.update({name: x[0]}))
    text = (ROOT / "LICENSE").read_text()
    model.model(
        AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids[:, :2048]
    )

    def writer(module, weight):
        gptq = solver(linear_with(weight))
        gptq.quantizer.configure(4, perchannel=True, sym=False)
        gptq.add_batch(inputs.pop(module), None)
        with mock.patch("torch.cuda.synchronize"):
            scales, zeros, groups = gptq.fasterquant(GROUP, group_size=GROUP, actorder=True)
        layer = layers.QuantLinear(4, GROUP, weight.shape[1], len(weight), False)
        layer.pack(gptq.layer, scales, zeros, groups)
        return layer.state_dict(), layer(torch.eye(weight.shape[1])).T

    return write(source, folder, GPTQ | {"group_size": GROUP}, writer)


@torch.no_grad()
def compressed_tensors(source, folder, preset):
    """One of its presets, with scales from each group's least and greatest weight."""
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights
    is_fp4 = "FP4" in preset
    args.group_size = args.group_size if is_fp4 else args.group_size and GROUP
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    quantization.apply_quantization_config(model, config)
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        whole, rows = module.weight.shape, 1 if args.strategy != "tensor" else len(module.weight)
        block = args.block_structure or (rows, args.group_size or whole[1])
        high, low = (
            sign * torch.max_pool2d(sign * module.weight[None], block, ceil_mode=True)[0]
            for sign in (1, -1)
        )
        if (outer := getattr(module, "weight_global_scale", None)) is not None:
            outer.copy_(generate_gparam(low.min(), high.max()))
        scale, zero = calculate_qparams(low, high, args, outer)
        module.weight_scale.copy_(scale.view_as(module.weight_scale))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.copy_(zero.view_as(module.weight_zero_point))
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    names = load_file(source / "model.safetensors")
    stored = model.state_dict()
    if "lm_head.weight" not in names:
        del stored["lm_head.weight"]
    quantized = copy_with(source, folder / "quantized", stored)
    compressor.update_config(quantized)
    if is_fp4:  # its decompressor would round each weight to bfloat16
        from compressed_tensors.compressors.nvfp4 import base

        exact = partial(base.unpack_fp4_from_uint8, dtype=torch.float32)
    with mock.patch.object(base, "unpack_fp4_from_uint8", exact) if is_fp4 else nullcontext():
        compressor.decompress_model(model)
    plain = {name: tensor for name, tensor in model.state_dict().items() if name in names}
    return quantized, copy_with(source, folder / "plain", plain)


def with_plain(source, folder, weights):
    """The folder that a tool has written, and a plain one with `weights` in place of its own."""
    quantized, tensors = folder / "quantized", load_file(source / "model.safetensors")
    assert weights
    assert weights.keys() <= tensors.keys()
    for file in source.glob("*.*"):
        if file.suffix in (".json", ".jinja") and not (quantized / file.name).exists():
            shutil.copy(file, quantized)
    return quantized, copy_with(source, folder / "plain", tensors | weights)


def bitsandbytes(source, folder, **config):
    """As transformers quantises and saves it."""
    bnb, weights = pytest.importorskip("bitsandbytes"), {}
    model = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, quantization_config=BitsAndBytesConfig(**config)
    )
    model.save_pretrained(folder / "quantized")
    for name, weight in model.named_parameters():
        if isinstance(weight, bnb.nn.Params4bit):
            weights[name] = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
        elif isinstance(weight, bnb.nn.Int8Params):
            weights[name] = bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    if model.config.model_type == "gpt2":  # whose matrices were transposed to be quantised
        weights = {name: weight.T for name, weight in weights.items()}
    return with_plain(source, folder, weights)


@torch.no_grad()
def modelopt(source, folder, recipe):
    """Calibrated on a few tokens, exported, and read back by its classes of quantised tensors."""
    mtq = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    mtq.quantize(model, getattr(mtq, f"{recipe}_CFG"), lambda model: model(torch.arange(16)[None]))
    export_hf_checkpoint(model, export_dir=folder / "quantized")
    stored = load_file(folder / "quantized" / "model.safetensors")
    weights = {name: each.float() for name, each in stored.items() if name in shapes}
    for name in (name for name in shapes if f"{name}_scale" in stored):
        scale, outer = stored[f"{name}_scale"], stored.get(f"{name}_scale_2")
        if stored[name].dtype == torch.uint8:
            kind, blocks = qtensor.NVFP4QTensor, {-1: shapes[name][1] // scale.shape[1]}
            if outer is None:
                kind, scale = qtensor.MXFP4QTensor, scale.view(-1, 1)
        elif scale.ndim == 4:
            kind, scale, blocks = qtensor.FP8QTensor, scale[:, 0, :, 0], {-1: 128, -2: 128}
        else:
            kind, scale, blocks = qtensor.FP8QTensor, scale.view(-1, 1), None
        weights[name] = kind(shapes[name], torch.float32, stored[name]).dequantize(
            scale=scale, double_scale=outer, block_sizes=blocks
        )
    return with_plain(source, folder, weights)


@torch.no_grad()
def quark(source, folder, scheme):
    """Calibrated on a few tokens, exported, and read back by its own importer."""
    package = pytest.importorskip("quark.torch")
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    quantizer = package.ModelQuantizer(package.LLMTemplate.get("llama").get_config(scheme))
    model = quantizer.quantize_model(model, torch.utils.data.DataLoader(torch.arange(16)[None]))
    package.export_safetensors(quantizer.freeze(model), folder / "quantized")
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model = package.import_model_from_safetensors(model, str(folder / "quantized"))
    weights = {
        f"{name}.weight": module._get_qweight(module.weight).float()
        for name, module in model.named_modules()
        if name.endswith("_proj")
    }
    return with_plain(source, folder, weights)


BITSANDBYTES = {
    "NF4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "FP4": {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
    "INT8": {"load_in_8bit": True},
}
RECIPES = ("NVFP4_DEFAULT", "MXFP4_DEFAULT", "FP8_DEFAULT")
RARER_RECIPES = ("W4A8_NVFP4_FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_2D_BLOCKWISE_WEIGHT_ONLY")
PRESETS = ("NVFP4A16", "MXFP4A16")
PRESETS += ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK")
MAKERS = {"AutoAWQ": autoawq, "AutoGPTQ": autogptq}
MAKERS |= {preset: partial(compressed_tensors, preset=preset) for preset in PRESETS}
MAKERS |= {f"bitsandbytes {k}": partial(bitsandbytes, **each) for k, each in BITSANDBYTES.items()}
MAKERS |= {f"ModelOpt {recipe}": partial(modelopt, recipe=recipe) for recipe in RECIPES}
MAKERS |= {f"Quark {scheme}": partial(quark, scheme=scheme) for scheme in ("mxfp4", "nvfp4")}
# The formats that SmolLM2 is put in. Plain FP8 has no package that writes it on a CPU.
REAL = {name: MAKERS[name] for name in MAKERS if name not in ("W4A16_ASYM", "W8A16", "FP8")}
REAL |= {
    name: partial(write, config=config, writer=writer)
    for name, (config, writer) in (
        ("fp8, tensor", FORMATS["fp8 by tensor"]),
        ("fp8, block", fp8_blocks(128, 128)),
    )
}
MAKERS |= {f"ModelOpt {recipe}": partial(modelopt, recipe=recipe) for recipe in RARER_RECIPES}
MAKERS |= {f"Quark {scheme}": partial(quark, scheme=scheme) for scheme in ("fp8", "ptpc_fp8")}
