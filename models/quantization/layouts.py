"""Reads a quantised matrix from the tensors that its maker stores.

A matrix is read whole and cut afterwards, so no rank's slice needs to respect a word or a group.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.kernels.quantized import Quantized
from baton.models.quantization.config import Quantization, Scheme
from baton.models.weights import Weights
from baton.proto.errors import SetupError

_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight outputs lies
# AutoAWQ divides the activations of Falcon, GPT-NeoX and BLOOM by these.
_AWQ_ACTIVATION_SCALES = ("act.scales", "gelu_impl.scales")


@dataclass(frozen=True)
class _Module:
    weights: Weights
    prefix: str
    outputs: int
    inputs: int

    def has(self, name: str) -> bool:
        return self.weights.has(self.prefix + name)

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.weights.stored(self.prefix + name, shape or None)
        if dtype and tensor.dtype != dtype:
            raise SetupError(f"{self.prefix}{name} is {tensor.dtype}, not {dtype}")
        return tensor

    def words(self, name: str, *shape: int) -> Tensor:
        return self.read(name, *shape, dtype=torch.int32)

    def grid(self, scheme: Scheme) -> tuple[int, int]:
        """How many scales there are, down and across."""
        down = -(-self.outputs // (scheme.rows or self.outputs))
        return down, -(-self.inputs // (scheme.columns or self.inputs))

    def groups(self, name: str, scheme: Scheme) -> Tensor:
        """Each input's group. With act-order it is stored under `name`."""
        if not self.has(name):
            inputs = torch.arange(self.inputs, device=self.weights.device)
            return inputs // (scheme.columns or self.inputs)
        groups = self.read(name, self.inputs).long()
        if groups.min() < 0 or groups.max() >= self.grid(scheme)[1]:
            raise SetupError(f"{self.prefix}{name} names a group that has no scales")
        return groups


def read_quantized(
    weights: Weights, quantization: Quantization, prefix: str, outputs: int, inputs: int
) -> Quantized | None:
    """The matrix of the module `prefix`, if it is stored quantised."""
    module, layout = _Module(weights, prefix, outputs, inputs), quantization.layout
    marks = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")
    if not (mark := next(filter(module.has, marks), None)):
        return None
    if not quantization.schemes:
        raise SetupError(f"there is {prefix}{mark}, but config.json does not say how to read it")
    if layout == "awq":
        return _awq(module, quantization.schemes[0])
    if layout.startswith("gptq"):
        return _gptq(module, quantization.schemes[0], zeros_less_one=layout == "gptq")
    return _compressed(module, quantization.schemes)


def _awq(module: _Module, scheme: Scheme) -> Quantized:
    """Words run along the outputs."""
    for name in _AWQ_ACTIVATION_SCALES:
        if module.weights.has(name := f"{module.prefix.rsplit('.', 2)[0]}.{name}"):
            raise SetupError(f"AWQ's scaled activations ({name}) are not supported")

    def unpacked(name: str, rows: int) -> Tensor:
        fields = _fields(module.words(name, rows, module.outputs // 8), 4)
        return fields.view(rows, -1, 8)[..., _AWQ_FIELDS].flatten(1).T

    count = module.grid(scheme)[1]
    codes, zeros = unpacked("qweight", module.inputs), unpacked("qzeros", count)
    scales = module.read("scales", count, module.outputs).T
    return _matrix(module, codes, scales, zeros, module.groups("g_idx", scheme), scheme.bits)


def _gptq(module: _Module, scheme: Scheme, zeros_less_one: bool) -> Quantized:
    """Words of codes run along the inputs, and words of zero points along the outputs."""
    bits, count = scheme.bits, module.grid(scheme)[1]
    codes = _fields(module.words("qweight", module.inputs * bits // 32, module.outputs).T, bits)
    words = module.words("qzeros", count, module.outputs * bits // 32)
    if zeros_less_one:  # whole words, since a zero point of 0 has borrowed from its neighbour
        words += 0x11111111 if bits == 4 else 0x01010101
    scales, zeros = module.read("scales", count, module.outputs).T, _fields(words, bits).T
    return _matrix(module, codes, scales, zeros, module.groups("g_idx", scheme), scheme.bits)


def _compressed(module: _Module, schemes: tuple[Scheme, ...]) -> Quantized:
    """compressed-tensors, and plain FP8, which differs in calling a block's scale its inverse."""
    outputs, inputs = module.outputs, module.inputs
    name = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
    scales = module.read(name)
    scales = scales.view(-1, 1) if scales.ndim < 2 else scales
    ungrouped = (schemes[0]._replace(rows=rows, columns=0) for rows in (0, 1))
    fitting = [scheme for scheme in (*schemes, *ungrouped) if module.grid(scheme) == scales.shape]
    if not fitting:
        shape = list(scales.shape)
        raise SetupError(f"{module.prefix}{name} is {shape}, which fits no scheme in config.json")
    scheme, zeros = fitting[0], torch.zeros(scales.shape, device=scales.device)
    if module.has("weight_packed"):
        words = module.words("weight_packed")
        bits = 4 if words.shape[1:] == (-(-inputs // 8),) else 8
        codes = _fields(module.words("weight_packed", outputs, -(-inputs * bits // 32)), bits)
        codes, offset = codes[:, :inputs], 2 ** (bits - 1)  # by which packing made them unsigned
    else:
        codes, bits, offset = module.read("weight", outputs, inputs), 8, 0
        if codes.dtype not in (torch.int8, torch.float8_e4m3fn):
            raise SetupError(f"{module.prefix}weight is {codes.dtype}, not int8 or float8_e4m3fn")
    if module.has("weight_zero_point"):
        zeros = module.read("weight_zero_point")
        if zeros.dtype == torch.int32:  # words run along the outputs
            zeros = _fields(zeros.T, bits).T[:outputs].float() - offset
        if zeros.numel() != scales.numel():
            raise SetupError(f"{module.prefix}weight_zero_point does not match its scales")
    own = torch.arange(outputs, device=scales.device) // (scheme.rows or outputs)
    scales, zeros = scales.float()[own], zeros.float().reshape(scales.shape)[own] + offset
    matrix = _matrix(module, codes, scales, zeros, module.groups("weight_g_idx", scheme), bits)
    # Scales of one shape do not tell two schemes apart, so the more exact product is taken.
    return replace(matrix, quantize_input=all(each.w8a8 for each in fitting))


def _fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned numbers in int32 words, lowest bits first, along the last dimension."""
    octets = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    return torch.stack((octets & 15, octets >> 4), dim=-1).flatten(1) if bits == 4 else octets


def _matrix(
    module: _Module, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int
) -> Quantized:
    zeros = zeros.float()
    if codes.dtype == torch.uint8 and bits == 8:  # the kernels take eight bits with a sign
        codes, zeros = (codes ^ 128).view(torch.int8), zeros - 128
    return Quantized(codes, scales.float(), zeros, groups, module.weights.dtype)
