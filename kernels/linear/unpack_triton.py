"""Turns tiles of a `Packed` matrix into 16-bit numbers, in the registers that a product reads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.linear import packed
from baton.kernels.linear.packed import Packed
from baton.kernels.linear.tables import TABLES

BLOCK = tl.constexpr(packed.BLOCK)
_EXPANDED = tl.constexpr(64)  # rows in one program
# Left to itself, the compiler takes twice the instructions. The interpreter and ROCm know no PTX.
NO_PTX = tl.constexpr(triton.knobs.runtime.interpret or torch.version.hip is not None)
# By table, and by whether its entries are bfloat16 or float16.
_TABLE_BYTES = {
    (name, dtype == torch.bfloat16): torch.tensor(table, dtype=dtype).view(torch.uint8).tolist()
    for name, table in TABLES.items()
    for dtype in (torch.bfloat16, torch.float16)
}


@triton.jit
def and_or(x: tl.tensor, mask: tl.tensor, bits: tl.tensor) -> tl.tensor:
    if NO_PTX:
        y = x & mask | bits
    else:
        code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
        y = tl.inline_asm_elementwise(code, "=r,r,r,r", [x, mask, bits], tl.int32, True, 1)
    return y


@triton.jit
def _multiply_add(x: tl.tensor, factor: tl.tensor, term: tl.tensor) -> tl.tensor:
    if NO_PTX:
        y = x * factor + term
    else:
        kind: tl.constexpr = "bf16x2" if x.dtype == tl.bfloat16 else "f16x2"
        code: tl.constexpr = "fma.rn." + kind + " $0, $1, $2, $3;"
        y = tl.inline_asm_elementwise(code, "=r,r,r,r", [x, factor, term], x.dtype, True, 2)
    return y


@triton.jit
def split_halves(words: tl.tensor, TYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    low, high = words.to(tl.int16), (words >> 16).to(tl.int16)
    return low.to(TYPE, bitcast=True), high.to(TYPE, bitcast=True)


@triton.jit
def _columns(pairs: tl.tensor, slabs: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Reorders `[lines, words, pairs of a word]` to `[lines, slabs, columns of a slab]`."""
    lines: tl.constexpr = pairs.shape[0]
    low, high = split_halves(pairs, TYPE)
    values = tl.join(low, high).reshape(lines, pairs.shape[1] // 4, 4, pairs.shape[2], 2)
    return values.permute(0, 1, 3, 2, 4).reshape(lines, slabs, values.numel // lines // slabs)


@triton.jit
def _unpack(
    words: tl.tensor, scales: tl.tensor, KIND: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    lines: tl.constexpr = words.shape[0]
    slabs: tl.constexpr = scales.shape[1]
    scale, minus_zero = split_halves(scales[:, :, None], TYPE)
    one = tl.full([1, 1, 1], 1, TYPE)
    counting: tl.constexpr = 0x43004300 if TYPE.is_bf16() else 0x64006400  # 128 or 1,024, twice
    if KIND == "int4":
        pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
        pairs = and_or(pairs.reshape(lines, words.shape[1], 4), 0x000F000F, counting)
        values = _multiply_add(_columns(pairs, slabs, TYPE), one, minus_zero)
    elif KIND == "int8":
        # bfloat16 counts only seven bits. The eighth is worth -128, and in either type it adds 128.
        pairs = tl.join(words, words >> 8)
        low = _columns(and_or(pairs, 0x007F007F, counting), slabs, TYPE)
        sign = _columns(and_or(pairs, 0x00800080, counting), slabs, TYPE)
        values = _multiply_add(sign, tl.full([1, 1, 1], -1, TYPE), low)
        values = _multiply_add(values, one, minus_zero)
    else:  # the sign stays, and the rest moves down; the scale makes up for the exponent's bias
        pairs = tl.join(words << 8, words)
        shift: tl.constexpr = 4 if TYPE.is_bf16() else 1
        pairs = and_or(pairs >> shift, 0x7F007F00 >> shift, pairs & ~0x7FFF7FFF)
        values = _columns(pairs, slabs, TYPE)
    values = _multiply_add(values, scale, tl.zeros([1, 1, 1], TYPE))
    return values.reshape(lines, values.numel // lines)


@triton.jit
def _moved(words: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    return words << BY if BY > 0 else words >> -BY


@triton.jit
def _fields(words: tl.tensor, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Extracts four fields of each half word, each moved to bit 4, along two new dimensions."""
    even = tl.join(_moved(words, 4 - FIRST), _moved(words, 4 - FIRST - 2 * STEP))
    odd = tl.join(_moved(words, 4 - FIRST - STEP), _moved(words, 4 - FIRST - 3 * STEP))
    return tl.join(even, odd)


@triton.jit
def _high_bits(high: tl.tensor) -> tl.tensor:
    """Unpacks each code's high bits from `affine.high_words`, and moves them to bit 4.

    The result is `[lines, low words, pairs of a word]`. The bits around them are not cleared.
    """
    lines: tl.constexpr = high.shape[0]
    if high.shape[1] == 4:
        even = tl.join(_fields(high, 0, 1), _fields(high, 8, 1))
        odd = tl.join(_fields(high, 4, 1), _fields(high, 12, 1))
        pairs = tl.join(even, odd).permute(0, 4, 5, 1, 2, 3)
    else:
        high = high.reshape(lines, 4, 2)
        pairs = tl.join(_fields(high, 0, 2), _fields(high, 8, 2)).permute(0, 2, 5, 1, 3, 4)
    return pairs.reshape(lines, 16, 4)


@triton.jit
def _unpack_affine(
    words: tl.tensor, high: tl.tensor, scales: tl.tensor, BITS: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    lines: tl.constexpr = words.shape[0]
    slabs: tl.constexpr = scales.shape[1]
    scale, offset = split_halves(scales[:, :, None], TYPE)
    counting: tl.constexpr = 0x43004300 if TYPE.is_bf16() else 0x64006400
    if BITS == 8:
        pairs = tl.join(words, words >> 8)
        low = _columns(and_or(pairs, 0x007F007F, counting), slabs, TYPE)
        sign = _columns(and_or(pairs, 0x00800080, counting), slabs, TYPE)
        values = _multiply_add(sign, tl.full([1, 1, 1], -1, TYPE), low)
    else:
        pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
        pairs = and_or(pairs.reshape(lines, words.shape[1], 4), 0x000F000F, counting)
        if BITS > 4:
            pairs = and_or(_high_bits(high), 0x00100010 if BITS == 5 else 0x00300030, pairs)
        middle: tl.constexpr = (128 if TYPE.is_bf16() else 1024) + 2 ** (BITS - 1)
        one, minus_middle = tl.full([1, 1, 1], 1, TYPE), tl.full([1, 1, 1], -middle, TYPE)
        values = _multiply_add(_columns(pairs, slabs, TYPE), one, minus_middle)
    return _multiply_add(values, scale, offset).reshape(lines, BLOCK)


@triton.constexpr_function
def _has_table(kind: str) -> bool:
    return kind in TABLES


@triton.constexpr_function
def _table_word(kind: str, is_bfloat16: bool, byte: int, first: int) -> int:
    """The low or the high byte of four 16-bit entries of a table, from `first` on."""
    octets = _TABLE_BYTES[kind, is_bfloat16][byte::2]
    return int.from_bytes(octets[first : first + 4], "little", signed=True)


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """Four of the eight bytes of two words. Each of the low four nibbles of `picks` is below 8."""
    if NO_PTX:
        y = 0
        for place in tl.static_range(4):
            pick = picks >> 4 * place
            y |= (tl.where(pick & 4 == 0, low, high) >> (pick & 3) * 8 & 255) << 8 * place
    else:
        code: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        y = tl.inline_asm_elementwise(code, "=r,r,r,r", [low, high, picks], tl.int32, True, 1)
    return y


@triton.jit
def _table_bytes(
    picks: tl.tensor,
    KIND: tl.constexpr,
    TYPE: tl.constexpr,
    BYTE: tl.constexpr,
    FIRST: tl.constexpr,
) -> tl.tensor:
    """One byte of each of four entries, which are picked among the eight from `FIRST` on."""
    low = tl.full([1], _table_word(KIND, TYPE.is_bf16(), BYTE, FIRST), tl.int32)
    high = tl.full([1], _table_word(KIND, TYPE.is_bf16(), BYTE, FIRST + 4), tl.int32)
    return _permute(low, high, picks)


@triton.jit
def _look_up(words: tl.tensor, KIND: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """The entries of each word's eight codes, as four pairs. The table stays in registers."""
    picks, sides = words & 0x77777777, and_or(words >> 1, 0x44444444, 0x32103210)
    picks, sides = tl.join(picks, picks >> 16), tl.join(sides, sides >> 16)
    # A code's low three bits pick from both halves of the table, and its fourth picks the half.
    low = _permute(
        _table_bytes(picks, KIND, TYPE, 0, 0), _table_bytes(picks, KIND, TYPE, 0, 8), sides
    )
    high = _permute(
        _table_bytes(picks, KIND, TYPE, 1, 0), _table_bytes(picks, KIND, TYPE, 1, 8), sides
    )
    first, second = tl.full([1], 0x5140, tl.int32), tl.full([1], 0x7362, tl.int32)
    return tl.join(_permute(low, high, first), _permute(low, high, second))


@triton.jit
def _small_floats(words: tl.tensor, AT: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """The E2M1 codes at bit `AT` of each half word, as floats with only their lowest exponents."""
    place: tl.constexpr = 6 if TYPE.is_bf16() else 9
    signs = _moved(words, 12 - AT) & ~0x7FFF7FFF
    return and_or(_moved(words, place - AT), 0x00070007 << place, signs)


@triton.jit
def _unpack_table(
    words: tl.tensor, scales: tl.tensor, KIND: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    lines: tl.constexpr = words.shape[0]
    slabs: tl.constexpr = 2 * scales.shape[1]
    first, second = split_halves(scales, TYPE)
    zero = tl.zeros([1, 1, 1], TYPE)
    if KIND == "fp4":  # already floats: moving their bits takes fewer instructions than a look-up
        even = tl.join(_small_floats(words, 0, TYPE), _small_floats(words, 8, TYPE))
        odd = tl.join(_small_floats(words, 4, TYPE), _small_floats(words, 12, TYPE))
        values = _columns(tl.join(even, odd).reshape(lines, words.shape[1], 4), slabs, TYPE)
        shortfall: tl.constexpr = 2.0**126 if TYPE.is_bf16() else 2.0**14
        values = _multiply_add(values, tl.full([1, 1, 1], shortfall, TYPE), zero)
    else:
        pairs = _look_up(words, KIND, TYPE).reshape(lines, words.shape[1], 4)
        values = _columns(pairs, slabs, TYPE)
    scale = tl.join(first, second).reshape(lines, slabs, 1)
    return _multiply_add(values, scale, zero).reshape(lines, BLOCK)


@triton.constexpr_function
def block_words(kind: str) -> int:
    """The words of one row's block."""
    return packed.BLOCK * int(kind[-1]) // 32


@triton.jit
def _load_tile(
    words: tl.tensor,
    scales: tl.tensor,
    lines: tl.tensor,
    height: tl.tensor,
    block: tl.tensor,
    SLAB: tl.constexpr,
    KIND: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """One block of the rows `lines`, of a matrix that has `height` rows."""
    a_block: tl.constexpr = block_words(KIND)
    low: tl.constexpr = 32 if a_block == 32 else 16  # the others have a code's fifth and sixth bit
    first = words + (lines[:, None] * a_block + tl.arange(0, low))
    scales += lines[:, None] + tl.arange(0, BLOCK // SLAB) * height
    codes, high = tl.load(first + block * height * a_block), None
    pairs = tl.load(scales + block * height * (BLOCK // SLAB))
    if a_block > low:
        rest = words + (lines[:, None] * a_block + tl.arange(0, a_block - low) + low)
        high = tl.load(rest + block * height * a_block)
    if KIND == "int4" or (KIND == "int8" or KIND == "float8"):
        tile = _unpack(codes, pairs, KIND, TYPE)
    elif _has_table(KIND):
        tile = _unpack_table(codes, pairs, KIND, TYPE)
    else:
        tile = _unpack_affine(codes, high, pairs, a_block * 32 // BLOCK, TYPE)
    return tile


@triton.jit
def multiply_tiles(
    x: tl.tensor,
    live: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    lines: tl.tensor,
    height: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    SLAB: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Multiplies the live rows at `x` by the blocks `first` to `last`, giving `[rows, lines]`."""
    x = x[:, None] + tl.arange(0, BLOCK)
    total = tl.zeros([lines.shape[0], x.shape[0]], tl.float32)
    for block in range(first, last):
        values = tl.load(x + block * BLOCK, live[:, None], 0.0)
        weights = _load_tile(words, scales, lines, height, block, SLAB, KIND, values.dtype)
        # Only the left side of Hopper's product can come from registers.
        total = tl.dot(weights, values.T, total)
    return total.T


@triton.jit
def _expand(
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    SLAB: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    block, lines = tl.program_id(0), tl.program_id(1) * _EXPANDED + tl.arange(0, _EXPANDED)
    inside = tl.minimum(lines, height - 1)
    tile = _load_tile(words, scales, inside, height, block, SLAB, KIND, out.dtype.element_ty)
    out += (lines.to(tl.int64)[:, None] * tl.num_programs(0) + block) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out, tile, lines[:, None] < height)


def expand(weight: Packed, dtype: torch.dtype) -> Tensor:
    """Dequantises a single packed matrix to `[outputs, width]`."""
    outputs = weight.shape[1]
    out = weight.words.new_empty(outputs, weight.width, dtype=dtype)
    _expand[(weight.words.shape[1], triton.cdiv(outputs, _EXPANDED.value))](
        weight.words, weight.scales, out, outputs, weight.slab, weight.kind
    )
    return out
