"""Quantised copies of a checkpoint, written and read back by each format's own package.

pip install --no-deps autoawq auto-gptq compressed-tensors loguru
"""

import importlib
import importlib.util
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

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
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights
    args.group_size = args.group_size and GROUP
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
        scale, zero = calculate_qparams(low, high, args)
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
    compressor.decompress_model(model)
    plain = {name: tensor for name, tensor in model.state_dict().items() if name in names}
    return quantized, copy_with(source, folder / "plain", plain)


PRESETS = ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK")
MAKERS = {"AutoAWQ": autoawq, "AutoGPTQ": autogptq}
MAKERS |= {preset: partial(compressed_tensors, preset=preset) for preset in PRESETS}
# The formats that SmolLM2 is put in. Plain FP8 has no package that writes it on a CPU.
REAL = {name: MAKERS[name] for name in MAKERS if name not in ("W4A16_ASYM", "W8A16", "FP8")}
REAL |= {
    name: partial(write, config=config, writer=writer)
    for name, (config, writer) in (
        ("fp8, tensor", FORMATS["fp8 by tensor"]),
        ("fp8, block", fp8_blocks(128, 128)),
    )
}
