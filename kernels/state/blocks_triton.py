"""The Triton twin of `blocks`."""

import triton
import triton.language as tl
from torch import Tensor

_TOKENS, _COLUMNS = 32, 128


@triton.jit
def _vectors(
    strides: tl.tuple,
    slots: tl.tensor,
    token: tl.tensor,
    count: tl.tensor,
    PLANES: tl.constexpr,
    heads: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """The address of each token's vector for this program's head. With no slots, they are dense."""
    lane = tl.program_id(1).to(tl.int64)
    layer, plane, head = lane // (PLANES * heads), lane // heads % PLANES, lane % heads
    start = layer * strides[0] + plane * strides[1] + head * strides[3]
    if slots is None:
        at = token.to(tl.int64) * strides[4]
    else:
        slot = tl.load(slots + token, token < count, 0)
        at = (slot // BLOCK_SIZE).to(tl.int64) * strides[2] + slot % BLOCK_SIZE * strides[4]
    return start + at


@triton.jit(do_not_specialize=["source_slots", "target_slots", "count", "heads"])
def _copy(
    source: tl.tensor,
    source_strides: tl.tuple,
    source_slots: tl.tensor,
    SOURCE_BLOCK: tl.constexpr,
    target: tl.tensor,
    target_strides: tl.tuple,
    target_slots: tl.tensor,
    TARGET_BLOCK: tl.constexpr,
    count: tl.tensor,
    PLANES: tl.constexpr,
    heads: tl.tensor,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (token < count) & (column < DIM)
    source += _vectors(source_strides, source_slots, token, count, PLANES, heads, SOURCE_BLOCK)
    target += _vectors(target_strides, target_slots, token, count, PLANES, heads, TARGET_BLOCK)
    tl.store(target + column, tl.load(source + column, inside), inside)


def _side(tensor: Tensor, slots: Tensor | None) -> tuple[object, ...]:
    if slots is None:
        layer, plane, head, token, _ = tensor.stride()
        return tensor, (layer, plane, 0, head, token), None, 0
    return tensor, tensor.stride()[:5], slots, tensor.shape[4]


def _launch(cache: Tensor, count: int, *sides: object) -> None:
    layers, planes, _, heads, _, dim = cache.shape
    grid = (triton.cdiv(count, _TOKENS), layers * planes * heads, triton.cdiv(dim, _COLUMNS))
    _copy[grid](*sides, count, planes, heads, dim, _TOKENS, _COLUMNS)


def gather(cache: Tensor, slots: Tensor) -> Tensor:
    layers, planes, _, heads, _, dim = cache.shape
    dense = cache.new_empty(layers, planes, heads, len(slots), dim)
    _launch(cache, len(slots), *_side(cache, slots), *_side(dense, None))
    return dense


def scatter(cache: Tensor, slots: Tensor, dense: Tensor) -> None:
    _launch(cache, len(slots), *_side(dense.contiguous(), None), *_side(cache, slots))


def copy_slots(source: Tensor, source_slots: Tensor, target: Tensor, target_slots: Tensor) -> None:
    _launch(source, len(source_slots), *_side(source, source_slots), *_side(target, target_slots))
