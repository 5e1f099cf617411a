"""Quantised copies of a checkpoint, each beside a plain one that holds the very same numbers.

These writers need no other package. `makers` has those that go through each format's own.
"""

import json
import re
import shutil
from functools import partial

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from baton.kernels.linear.tables import TABLES
from tests.models.support import edit_json

PROJECTIONS = r".*\.(\w+_proj|w\d|c_attn|c_fc|query_key_value|dense\w*)"


def copy_with(source, folder, tensors, **config):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx", "runs"))
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", **config)
    return folder


def write(source, folder, config, writer, modules=PROJECTIONS, transposed=False):
    """`writer(module, weight)` gives a module's tensors and the weight that they stand for."""
    torch.manual_seed(0)
    stored = load_file(source / "model.safetensors")
    plain = dict(stored)
    for name in sorted(plain):
        if match := re.fullmatch(rf"({modules})\.weight", name):
            weight = stored.pop(name).float()
            tensors, weight = writer(match[1], weight.T if transposed else weight)
            stored |= {f"{match[1]}.{kind}": tensor for kind, tensor in tensors.items()}
            plain[name] = weight.T if transposed else weight
    quantized = copy_with(source, folder / "quantized", stored, quantization_config=config)
    return quantized, copy_with(source, folder / "plain", plain)


def round_groups(weight, groups, bits):
    """Codes, float16 scales, zero points and the weight, with each group's range used in full."""
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low = torch.stack([each.amin(1) for each in members], 1).clamp(max=0)
    high = torch.stack([each.amax(1) for each in members], 1).clamp(min=1e-3)
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(max=2**bits - 1)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups]


def words(numbers, bits, order=None):
    """Packs the last dimension, lowest bits first."""
    count = 32 // bits
    fields = F.pad(numbers.long(), (0, -numbers.shape[1] % count)).unflatten(1, (-1, count))
    return (fields[..., order or range(count)] << torch.arange(0, 32, bits)).sum(-1).int()


def groups_of(weight, size, shuffled=False):
    """Projections of one input get one order, as they do from GPTQ."""
    inputs = weight.shape[1]
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    return (order if shuffled else torch.arange(inputs)) // (size if size > 0 else inputs)


def awq(module, weight, size=32):
    codes, scales, zeros, weight = round_groups(weight, groups_of(weight, size), 4)
    qweight, qzeros = (words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, weight


def gptq(module, weight, size=32, bits=4, shuffled=True, less=0x11111111):
    groups = groups_of(weight, size, shuffled)
    weight[0] = weight[0].abs()  # so that a zero point of 0 occurs
    codes, scales, zeros, weight = round_groups(weight, groups, bits)
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - less}
    return tensors | {"scales": scales.T, "g_idx": groups.int()}, weight


def packed(module, weight, size=32):
    groups = groups_of(weight, size, shuffled=True)
    codes, scales, zeros, weight = round_groups(weight, groups, 4)
    tensors = {"weight_packed": words(codes, 4), "weight_zero_point": words(zeros.T, 4).T}
    return tensors | {"weight_scale": scales, "weight_g_idx": groups.int()}, weight


def eight_bits(module, weight, dtype=torch.float8_e4m3fn, block=(1, None), name="weight_scale"):
    block = [size or whole for size, whole in zip(block, weight.shape, strict=True)]
    largest = F.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    scales = largest / (448 if dtype.is_floating_point else 127)
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    spread = spread[: len(weight), : weight.shape[1]]
    codes = (weight / spread if dtype.is_floating_point else (weight / spread).round()).to(dtype)
    scales = scales.squeeze() if scales.numel() == 1 and name == "weight_scale" else scales
    return {"weight": codes, name: scales, "input_scale": torch.tensor(0.1)}, codes.float() * spread


def nearest(numbers, table):
    return (numbers[..., None] - table).abs().argmin(-1)


def bitsandbytes(module, weight, kind="nf4", block=64, nested=True, storage=torch.uint8):
    table, tensors = torch.tensor(TABLES["nf4" if kind == "nf4" else "bnb_fp4"]), {}
    state = {"quant_type": kind, "blocksize": block, "shape": list(weight.shape)}
    blocks = weight.reshape(-1, block)
    absmax = scales = blocks.abs().amax(1)
    if nested:
        bytes_table, offset = torch.linspace(-1, 1, 256) ** 3, float(scales.mean())
        outer = torch.stack([each.abs().max() for each in (scales - offset).split(48)])
        spread = outer.repeat_interleave(48)[: len(scales)]
        absmax = nearest((scales - offset) / spread, bytes_table).byte()
        scales = bytes_table[absmax.long()] * spread + offset
        state |= {"nested_blocksize": 48, "nested_offset": offset}
        tensors = {"weight.nested_absmax": outer, "weight.nested_quant_map": bytes_table}
    codes = nearest(blocks / scales[:, None], table)
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).byte().view(storage).view(-1, 1)
    tensors |= {"weight": pairs, "weight.absmax": absmax, "weight.quant_map": table}
    state = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    tensors[f"weight.quant_state.bitsandbytes__{kind}"] = state
    return tensors, (table[codes] * scales[:, None]).view(weight.shape)


def llm_int8(module, weight):
    largest = weight.abs().amax(1, keepdim=True)
    codes = (weight / largest * 127).round().to(torch.int8)
    tensors = {"weight": codes, "SCB": largest[:, 0], "weight_format": torch.tensor(0).byte()}
    return tensors, codes * (largest / 127)


def fp4(module, weight, name="weight", outer="weight_scale_2"):
    """NVFP4, whose scale for the whole tensor is `outer`. Without that, MXFP4."""
    table, groups = torch.tensor(TABLES["fp4"]), weight.unflatten(1, (-1, 16 if outer else 32))
    scales = groups.abs().amax(2) / 6
    if outer:
        inverse = 448 / scales.max()
        stored = (scales * inverse).to(torch.float8_e4m3fn)
        tensors = {outer: inverse if outer == "weight_global_scale" else 1 / inverse}
        scales = stored.float() * (1 / inverse)
    else:
        tensors, stored = {}, (scales.log2().ceil() + 127).byte()
        scales = 2 ** (stored.float() - 127)
    codes = nearest(groups / scales[..., None], table)
    pairs = (codes[..., ::2] | codes[..., 1::2] << 4).byte().flatten(1)
    weight = (table[codes] * scales[..., None]).flatten(1)
    return tensors | {name: pairs, "weight_scale": stored}, weight


def compressed(stored_as, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    config = {"quant_method": "compressed-tensors", "format": stored_as, "ignore": ["lm_head"]}
    return config | {"config_groups": {"group_0": group}}


def fp8_blocks(rows, columns):
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [rows, columns]}
    return config, partial(eight_bits, block=(rows, columns), name="weight_scale_inv")


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False}
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
QUARK_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": QUARK_MXFP4}}
FORMATS = {
    "awq": (AWQ, awq),
    "gptq": (GPTQ | {"damp_percent": 0.01}, gptq),
    "gptq_v2 in 8 bits": (
        GPTQ | {"bits": 8, "group_size": -1, "desc_act": False, "checkpoint_format": "gptq_v2"},
        partial(gptq, size=-1, bits=8, shuffled=False, less=0),
    ),
    "w4a16": (
        compressed("pack-quantized", num_bits=4, symmetric=False, group_size=32, actorder="group"),
        packed,
    ),
    "int8": (
        compressed("int-quantized", num_bits=8, strategy="channel"),
        partial(eight_bits, dtype=torch.int8),
    ),
    "fp8 by channel": (compressed("float-quantized", type="float", strategy="channel"), eight_bits),
    "fp8 by tensor": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        partial(eight_bits, block=(None, None)),
    ),
    "fp8 by block": fp8_blocks(24, 48),
    "nf4": (BNB, bitsandbytes),
    "bnb fp4, in blocks across rows": (
        BNB | {"bnb_4bit_quant_type": "fp4"},
        partial(bitsandbytes, kind="fp4", block=256, nested=False, storage=torch.bfloat16),
    ),
    "bnb int8": ({"quant_method": "bitsandbytes", "load_in_8bit": True}, llm_int8),
    "nvfp4": (
        compressed("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16),
        partial(fp4, name="weight_packed", outer="weight_global_scale"),
    ),
    "modelopt nvfp4": (MODELOPT, fp4),
    "quark mxfp4": (QUARK, partial(fp4, outer=None)),
}
