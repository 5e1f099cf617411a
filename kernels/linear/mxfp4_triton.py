"""Products with an `Mxfp4` matrix, which is decoded in the registers that the product reads."""

import triton
import triton.language as tl

from baton.kernels.linear import mxfp4
from baton.kernels.linear.unpack_triton import NO_PTX, and_or, split_halves

BLOCK, _WORDS = tl.constexpr(mxfp4.BLOCK), tl.constexpr(mxfp4.BLOCK // 8)
_SIGNS, _MAGNITUDES = tl.constexpr(~0x7FFF7FFF), tl.constexpr(0x01C001C0)


@triton.jit
def _scaled(pairs: tl.tensor, exponents: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Both bfloat16 of each word times a power of two, along a new last dimension."""
    if TYPE.is_bf16() and not NO_PTX:
        code: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
        operands = [pairs, exponents * 0x00800080, tl.full([1], _SIGNS, tl.int32)]
        pairs = tl.inline_asm_elementwise(code, "=r,r,r,r", operands, tl.int32, True, 1)
        low, high = split_halves(pairs, TYPE)
    else:
        scale = (exponents << 23).to(tl.float32, bitcast=True)
        low = ((pairs << 16).to(tl.float32, bitcast=True) * scale).to(TYPE)
        high = ((pairs & ~0xFFFF).to(tl.float32, bitcast=True) * scale).to(TYPE)
    return tl.join(low, high)


@triton.jit
def _decode(words: tl.tensor, scales: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Decodes `[lines, blocks * 16]` words and their scales to `[lines, blocks * BLOCK]` values.

    Triton computes this in the product's own register layout only if it follows from nothing but
    loads and constants. With a `tl.arange` or a scalar here, the result goes through shared memory.
    """
    lines: tl.constexpr = scales.shape[0]
    blocks: tl.constexpr = scales.shape[1]
    first = words & (_SIGNS | _MAGNITUDES)
    second = words << 6 & (_SIGNS | _MAGNITUDES)
    third = and_or(words << 3, _MAGNITUDES, words << 1 & _SIGNS)
    fourth = and_or(words >> 4, _MAGNITUDES, words << 2 & _SIGNS)
    pairs = tl.join(tl.join(first, third), tl.join(second, fourth))
    pairs = pairs.reshape(lines, blocks, 4, 4, 4)  # thread, group, pair
    exponents = tl.join(tl.join(scales, scales >> 16), tl.join(scales >> 8, scales >> 24)) & 255
    values = _scaled(pairs, exponents.reshape(lines, blocks, 1, 4, 1), TYPE)
    return values.permute(0, 1, 3, 4, 2, 5).reshape(lines, blocks * BLOCK)


@triton.jit
def multiply_mxfp4(
    x: tl.tensor,
    live: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    matrix: tl.tensor,
    lines: tl.tensor,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Multiplies the live rows at `x` by some lines of one matrix, giving `[rows, lines]`.

    A turn of the loop takes `INPUTS` columns, in whole blocks. The result still lacks its gains.
    """
    column, word = tl.arange(0, INPUTS)[None, :], tl.arange(0, INPUTS // 8)[None, :]
    block = tl.arange(0, INPUTS // BLOCK)[None, :]
    first = matrix.to(tl.int64) * ((DEPTH + BLOCK - 1) // BLOCK * HEIGHT)
    x = x[:, None] + column
    words += first * _WORDS + (word // _WORDS * HEIGHT + lines[:, None]) * _WORDS + word % _WORDS
    scales += first + block * HEIGHT + lines[:, None]
    total = tl.zeros([lines.shape[0], x.shape[0]], tl.float32)
    for base in range(0, DEPTH, INPUTS):
        left = DEPTH - base if DEPTH % INPUTS else INPUTS
        whole = left if INPUTS > BLOCK else BLOCK  # the weights are padded to whole blocks
        values = tl.load(x + base, live[:, None] & (column < left), 0.0)
        codes = tl.load(words + base // 8 * HEIGHT, word // _WORDS * BLOCK < whole, 0)
        exponents = tl.load(scales + base // BLOCK * HEIGHT, block * BLOCK < whole, 0)
        # Only the left side of Hopper's product can come from registers.
        total = tl.dot(_decode(codes, exponents, values.dtype), values.T, total)
    return total.T
