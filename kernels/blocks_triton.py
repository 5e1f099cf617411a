"""The Triton twin of `blocks`."""

import triton
import triton.language as tl
from torch import Tensor

_TOKENS, _COLUMNS = 32, 128


@triton.jit(do_not_specialize=["slots", "count"])
def _copy(
    cache: tl.tensor,
    dense: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    plane_stride: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    TO_CACHE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    lane = tl.program_id(1).to(tl.int64)  # (layer, plane, head), flattened
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (token < count) & (column < DIM)
    slot = tl.load(slots + token, token < count, 0).to(tl.int64)
    vector = (slot // BLOCK_SIZE * HEADS + lane % HEADS) * BLOCK_SIZE + slot % BLOCK_SIZE
    paged = cache + lane // HEADS * plane_stride + vector * DIM + column
    flat = dense + (lane * count + token) * DIM + column
    if TO_CACHE:
        tl.store(paged, tl.load(flat, inside), inside)
    else:
        tl.store(flat, tl.load(paged, inside), inside)


def _launch(cache: Tensor, slots: Tensor, dense: Tensor, to_cache: bool) -> None:
    layers, planes, blocks, heads, block_size, dim = cache.shape
    grid = (triton.cdiv(len(slots), _TOKENS), layers * planes * heads, triton.cdiv(dim, _COLUMNS))
    _copy[grid](
        *(cache, dense, slots, len(slots), blocks * heads * block_size * dim),
        *(heads, block_size, dim, to_cache, _TOKENS, _COLUMNS),
    )


def gather(cache: Tensor, slots: Tensor) -> Tensor:
    layers, planes, _, heads, _, dim = cache.shape
    dense = cache.new_empty(layers, planes, heads, len(slots), dim)
    _launch(cache, slots, dense, to_cache=False)
    return dense


def scatter(cache: Tensor, slots: Tensor, dense: Tensor) -> None:
    _launch(cache, slots, dense.contiguous(), to_cache=True)
