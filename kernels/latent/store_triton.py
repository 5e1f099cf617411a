"""The Triton twin of `store`, and how the other kernels read what it has stored."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.attention.rope_triton import FP8_MAX
from baton.kernels.overlap_triton import await_previous, overlap, start_next


class Pages(NamedTuple):
    """The constants of a cache, which kernels take under these names."""

    BLOCK_SIZE: int
    BLOCK_STRIDE: int
    SLOT_STRIDE: int
    FIXED: int  # the values of a vector before its rotary ones
    ROTARY: int

    @classmethod
    def of(cls, cache: Tensor, rotations: Tensor) -> dict[str, int]:
        (_, size, width), rotary = cache.shape, rotations.shape[1]
        return cls(size, cache.stride(0), cache.stride(1), width - rotary, rotary)._asdict()


@triton.constexpr_function
def padded(size: int) -> int:
    """The side of a tile that holds `size` values and that `tl.dot` takes."""
    return max(1 << (size - 1).bit_length(), 16)


@triton.jit
def load_rows(starts: tl.tensor, live: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The `SIZE` values from each of `starts`. Padding and rows that are not `live` are zero."""
    column = tl.arange(0, padded(SIZE))[None, :]
    return tl.load(starts[:, None] + column, live[:, None] & (column < SIZE), 0.0)


@triton.jit
def store_rows(starts: tl.tensor, rows: tl.tensor, live: tl.tensor, SIZE: tl.constexpr) -> None:
    column = tl.arange(0, padded(SIZE))[None, :]
    tl.store(starts[:, None] + column, rows, live[:, None] & (column < SIZE))


@triton.jit
def load_rotated(
    starts: tl.tensor,
    live: tl.tensor,
    rotations: tl.tensor,
    position: tl.tensor,
    ROTARY: tl.constexpr,
) -> tl.tensor:
    """Like `load_rows` for rotary values, which it turns. The result is in float32."""
    column = tl.arange(0, padded(ROTARY))[None, :]
    inside, is_low = live[:, None] & (column < ROTARY), column < ROTARY // 2
    angles = (rotations + position.to(tl.int64) * ROTARY)[:, None] + column % (ROTARY // 2)
    cos, sin = tl.load(angles, inside, 0.0), tl.load(angles + ROTARY // 2, inside, 0.0)
    own = tl.load(starts[:, None] + column, inside, 0.0).to(tl.float32)
    partner = tl.load(starts[:, None] + (column + ROTARY // 2) % ROTARY, inside, 0.0)
    return own * cos + partner.to(tl.float32) * tl.where(is_low, -sin, sin)


@triton.jit
def slots_of(
    table: tl.tensor, key: tl.tensor, end: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """The slots of the positions `key` that are below `end`, by a row of the block table."""
    slot = tl.load(table + key // BLOCK_SIZE, key < end, 0) * BLOCK_SIZE + key % BLOCK_SIZE
    # Triton infers that all these sums are multiples of BLOCK_SIZE, as the first is, and would then
    # load vectors that are not aligned as if they were.
    return tl.multiple_of(slot, 1)


@triton.jit
def offsets_of(
    slot: tl.tensor, BLOCK_SIZE: tl.constexpr, BLOCK_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr
) -> tl.tensor:
    return (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE + slot % BLOCK_SIZE * SLOT_STRIDE


@triton.jit(do_not_specialize=["positions", "slots"])
def _store_latents(
    x: tl.tensor,
    x_stride: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    EPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    FIXED: tl.constexpr,
    ROTARY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    token, live = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.full([1], True, tl.int1)
    position, source = tl.load(positions + token), x + token * x_stride
    target = cache + offsets_of(tl.load(slots + token), BLOCK_SIZE, BLOCK_STRIDE, SLOT_STRIDE)
    await_previous(OVERLAP)
    fixed = load_rows(source, live, FIXED).to(tl.float32)
    if EPS is not None:
        fixed *= tl.rsqrt(tl.sum(fixed * fixed) / FIXED + EPS)
    rotary = load_rotated(source + FIXED, live, rotations, position, ROTARY)
    if cache.dtype.element_ty == tl.float8e4nv:
        fixed, rotary = tl.clamp(fixed, -FP8_MAX, FP8_MAX), tl.clamp(rotary, -FP8_MAX, FP8_MAX)
    store_rows(target, fixed, live, FIXED)
    store_rows(target + FIXED, rotary, live, ROTARY)


def store_latents(
    x: Tensor, eps: float | None, rotations: Tensor, positions: Tensor, slots: Tensor, cache: Tensor
) -> None:
    _store_latents[(len(x),)](
        *(x, x.stride(0), rotations, positions, slots, cache, eps),
        **Pages.of(cache, rotations),
        **overlap(x),
        num_warps=2,
    )
