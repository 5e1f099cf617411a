"""The Triton twin of `spans.locate_spans`, and the readers of `plan`'s items for other kernels."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.recurrent import plan
from baton.kernels.recurrent.plan import ChunkItem, PlannedSpan, SpanItem
from baton.kernels.state import rows as row_limits
from baton.kernels.state.rows import Rows

_PLANNED_WIDTH = tl.constexpr(len(PlannedSpan._fields))
_SPAN_WIDTH = tl.constexpr(len(SpanItem._fields))
_CHUNK_WIDTH = tl.constexpr(len(ChunkItem._fields))
_NEVER, _MAX_RUN = tl.constexpr(plan.NEVER), tl.constexpr(row_limits.MAX_RUN)


@triton.jit
def read_span(items: tl.tensor, index: tl.tensor) -> SpanItem:
    """Loads one `SpanItem`. Tokens, blocks and slots are int64, since large strides scale them."""
    at = items + index * _SPAN_WIDTH
    return SpanItem(
        tl.load(at).to(tl.int64),
        tl.load(at + 1),
        tl.load(at + 2).to(tl.int64),
        tl.load(at + 3) > 0,
        tl.load(at + 4),
        tl.load(at + 5).to(tl.int64),
        tl.load(at + 6),
        tl.load(at + 7).to(tl.int64),
        tl.load(at + 8),
        tl.load(at + 9).to(tl.int64),
        tl.load(at + 10).to(tl.int64),
    )


@triton.jit
def read_chunk(items: tl.tensor, index: tl.tensor) -> ChunkItem:
    at = items + index * _CHUNK_WIDTH
    return ChunkItem(tl.load(at).to(tl.int64), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3))


@triton.jit(do_not_specialize=["planned", "row_states"])
def _locate_spans(
    planned: tl.tensor,
    length: tl.tensor,
    limit: tl.tensor,
    block_table: tl.tensor,
    row_states: tl.tensor,
    stride: tl.tensor,
    record_base: tl.tensor,
    items: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    planned += tl.program_id(0) * _PLANNED_WIDTH
    count, row = tl.load(planned + 1), tl.load(planned + 2).to(tl.int64) * stride
    position, tentative = tl.load(length + row) + tl.load(planned + 3), tl.load(planned + 4)
    is_live, is_long = (count > 0) & (position < tl.load(limit + row) - 1), count > _MAX_RUN
    state = row_states + row
    recorded_from, replay_from = tl.load(state + 1, is_live, 0), tl.load(state + 2)
    replayed = tl.where(recorded_from > 0, position - recorded_from, 0)
    certain, record_slot = count - tentative, tl.load(record_base) + tl.load(planned + 5)

    boundary = (position + certain) // BLOCK_SIZE * BLOCK_SIZE
    passes = is_live & (boundary > position - replayed)
    snapshot = tl.load(block_table + row + boundary // BLOCK_SIZE - 1, passes, 0)
    item = SpanItem(
        tl.load(planned),
        tl.where(is_live | is_long, count, 0),
        tl.load(state, is_live, 0),
        (is_live & (position > 0)).to(tl.int32),
        replayed,
        replay_from + replayed,
        certain,
        record_slot - certain,
        tl.where((snapshot > 0) & (count <= _MAX_RUN), boundary - position, _NEVER),
        snapshot,
        tl.load(planned + 6),
    )
    for column in tl.static_range(_SPAN_WIDTH):
        tl.store(items + tl.program_id(0) * _SPAN_WIDTH + column, item[column])
    tl.store(state + 1, tl.where(tentative > 0, position + certain, 0), is_live)
    tl.store(state + 2, record_slot, is_live)


def locate_spans(
    planned: Tensor, rows: Rows, row_states: Tensor, record_base: Tensor, block_size: int
) -> Tensor:
    items = planned.new_empty(len(planned), len(SpanItem._fields))
    if len(planned):
        # One warp, so that no thread reads a row that another has already changed.
        _locate_spans[(len(planned),)](
            *(planned, rows.length, rows.limit, rows.block_table, row_states, rows.stride),
            *(record_base, items, block_size),
            num_warps=1,
        )
    return items
