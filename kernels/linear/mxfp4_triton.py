"""Products with an `Mxfp4` matrix, which is decoded in the registers that the product reads."""

import triton
import triton.language as tl

from baton.kernels.linear import mxfp4
from baton.kernels.linear.unpack_triton import NO_PTX, and_or, split_halves

GROUP, BLOCK = tl.constexpr(mxfp4.GROUP), tl.constexpr(mxfp4.BLOCK)
QUAD = tl.constexpr(4 * mxfp4.GROUP)  # columns whose scales share a word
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
def _decode(words: tl.tensor, exponents: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """From `[lines, columns / 8]` and `[lines, groups]` to `[lines, columns]`."""
    lines: tl.constexpr = words.shape[0]
    blocks: tl.constexpr = words.shape[1] * 8 // BLOCK
    first = words & (_SIGNS | _MAGNITUDES)
    second = words << 6 & (_SIGNS | _MAGNITUDES)
    third = and_or(words << 3, _MAGNITUDES, words << 1 & _SIGNS)
    fourth = and_or(words >> 4, _MAGNITUDES, words << 2 & _SIGNS)
    pairs = tl.join(tl.join(first, third), tl.join(second, fourth))
    pairs = pairs.reshape(lines, blocks, 4, BLOCK // GROUP, 4)  # thread, group, pair
    values = _scaled(pairs, exponents.reshape(lines, blocks, 1, BLOCK // GROUP, 1), TYPE)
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

    A turn of the loop takes `INPUTS` columns. The result still lacks the matrix's gains.
    """
    quads: tl.constexpr = (INPUTS + QUAD - 1) // QUAD
    column, word = tl.arange(0, INPUTS)[None, :], tl.arange(0, INPUTS // 8)[None, :]
    quad, group = tl.arange(0, quads)[None, :], tl.arange(0, INPUTS // GROUP // quads)
    block = word // (BLOCK // 8)
    x = x[:, None] + column
    words += matrix.to(tl.int64) * (HEIGHT * ((DEPTH + BLOCK - 1) // BLOCK) * (BLOCK // 8))
    scales += matrix.to(tl.int64) * (HEIGHT * ((DEPTH + QUAD - 1) // QUAD))
    words += (block * HEIGHT + lines[:, None]) * (BLOCK // 8) + word % (BLOCK // 8)
    scales += quad * HEIGHT + lines[:, None]
    total = tl.zeros([lines.shape[0], x.shape[0]], tl.float32)
    for base in range(0, DEPTH, INPUTS):
        left = DEPTH - base if DEPTH % INPUTS else INPUTS
        values = tl.load(x + base, live[:, None] & (column < left), 0.0)
        codes = tl.load(words + base // 8 * HEIGHT, block * BLOCK < left, 0)
        exponents = tl.load(scales + base // QUAD * HEIGHT, quad * QUAD < left, 0)
        first_group = base // GROUP % 4 if INPUTS < QUAD else 0
        exponents = exponents[:, :, None] >> 8 * (first_group + group)[None, None, :] & 255
        # Only the left side of Hopper's product can come from registers.
        weights = _decode(codes, exponents, values.dtype)
        total = tl.dot(weights, values.T, total)
    return total.T
