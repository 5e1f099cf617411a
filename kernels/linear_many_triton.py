"""The gated product for prompts on Hopper. Gate and up projection never travel to memory."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels.activation_triton import gate_halves

ROWS, OUTPUTS, INPUTS = tl.constexpr(128), tl.constexpr(128), tl.constexpr(64)
# Tiles go down this many row tiles before they move across, so that L2 holds what they share.
BAND = tl.constexpr(16)


@triton.jit(do_not_specialize=["rows"])
def _gate_many(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
) -> None:
    """Each program takes many tiles, and loads the next one's operands while it stores a result."""
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(outputs, OUTPUTS)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        top = tile // (across * BAND) * BAND
        index = tile - top * across
        height = tl.minimum(down - top, BAND)
        row, output = (top + index % height) * ROWS, index // height * OUTPUTS
        total = tl.zeros([ROWS, 2 * OUTPUTS], tl.float32)
        for base in range(0, inputs, INPUTS):
            values = x.load([row, base])
            weights = weight.load([0, output, base]).reshape(2 * OUTPUTS, INPUTS)
            total = tl.dot(values, weights.T, total)
        out.store([row, output], gate_halves(total).to(out.dtype))


def gate_many(x: Tensor, weight: Tensor, programs: int) -> Tensor:
    """For 16-bit types, with inputs and outputs that are multiples of 8."""
    (rows, inputs), outputs = x.shape, len(weight) // 2
    out, halves = x.new_empty(rows, outputs), weight.view(2, outputs, inputs)
    _gate_many[(programs,)](
        TensorDescriptor.from_tensor(x, [ROWS.value, INPUTS.value]),
        TensorDescriptor.from_tensor(halves, [2, OUTPUTS.value, INPUTS.value]),
        TensorDescriptor.from_tensor(out, [ROWS.value, OUTPUTS.value]),
        *(rows, outputs, inputs),
        num_warps=8,
        num_stages=4,
    )
    return out
