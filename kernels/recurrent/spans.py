"""Completes the items of `plan` from the rows, and follows them for the PyTorch twins."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from baton.kernels.recurrent.plan import NEVER, PlannedSpan, RecurrentBatch, SpanItem
from baton.kernels.state.rows import MAX_RUN, Rows
from baton.proto.steps import RowState

# (states, *inputs) -> (outputs, new states). States are `[spans, heads, width]` in float32, and
# inputs and outputs `[spans, tokens, ...]`. It must not change its arguments.
Advance = Callable[..., tuple[Tensor, Sequence[Tensor]]]


def locate_spans(
    planned: Tensor, rows: Rows, row_states: Tensor, record_base: Tensor, block_size: int
) -> Tensor:
    """The `SpanItem` of each `PlannedSpan`. It notes the new records in the rows: call it once.

    A snapshot is due where the state passes the end of a block whose entry in the table is not 0.

    rows: with the recurrent group's block table
    row_states: `[rows, 3]`, the columns of `RowState`, with the stride of `rows`
    record_base: `[1]`, the first slot that this step may write
    """
    span = PlannedSpan(*planned.unbind(1))
    state, position = RowState(*row_states[span.row].unbind(1)), rows.length[span.row] + span.offset
    is_live, is_long = (
        (span.count > 0) & (position < rows.limit[span.row] - 1),
        span.count > MAX_RUN,
    )
    replayed = torch.where(is_live & (state.recorded_from > 0), position - state.recorded_from, 0)
    certain, record_slot = span.count - span.tentative, record_base + span.record_offset

    boundary = (position + certain) // block_size * block_size
    passes = is_live & (boundary > position - replayed)
    snapshot = rows.block_table[span.row, (boundary // block_size - 1) * passes] * passes
    item = SpanItem(
        first=span.first,
        count=span.count * (is_live | is_long),
        block=state.block * is_live,
        has_state=(is_live & (position > 0)).int(),
        replayed=replayed,
        replay_slot=state.record_slot + replayed,
        certain=certain,
        record_slot=record_slot - certain,
        snapshot_at=torch.where((snapshot > 0) & ~is_long, boundary - position, NEVER),
        snapshot_block=snapshot,
        first_chunk=span.first_chunk,
    )
    noted = RowState(state.block, (position + certain) * (span.tentative > 0), record_slot)
    row_states[span.row[is_live]] = torch.stack(noted, dim=1)[is_live]
    return torch.stack(item, dim=1)


def advance_spans(
    advance: Advance,
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    records: Sequence[Tensor],
    batch: RecurrentBatch,
    out: Tensor,
) -> Tensor:
    """Runs the loop of `plan` over all spans, and returns `out`. It waits for the device.

    inputs, out: `[tokens, ...]`
    states: `[blocks, heads, width]`
    records: `[slots, ...]`, for the first inputs. The others are replayed as zeros.
    """
    alike: dict[tuple[int, int, int, int], list[list[int]]] = defaultdict(list)
    for columns in batch.short.tolist() + batch.long.tolist():
        if (item := SpanItem(*columns)).count:
            alike[item.replayed, item.count, item.certain, item.snapshot_at].append(columns)

    for (replayed, count, certain, snapshot_at), items in alike.items():
        span = SpanItem(*torch.tensor(items, device=out.device).unbind(1))
        index = torch.arange(-replayed, count, device=out.device)
        tokens = span.first[:, None] + index[replayed:]
        fed = [each[tokens] for each in inputs]
        if certain < count:
            for record, own in zip(records, fed, strict=False):
                record[span.record_slot[:, None] + index[replayed + certain :]] = own[:, certain:]
        if replayed:
            past = [record[span.replay_slot[:, None] + index[:replayed]] for record in records]
            past += [x.new_zeros(len(x), replayed, *x.shape[2:]) for x in fed[len(records) :]]
            fed = [torch.cat(pair, dim=1) for pair in zip(past, fed, strict=True)]

        is_new = (span.has_state == 0)[:, None, None]
        current: Sequence[Tensor] = [s[span.block].float().masked_fill_(is_new, 0) for s in states]
        outputs = []
        for start, end in pairwise(sorted({-replayed, snapshot_at, certain, count} - {NEVER})):
            y, current = advance(current, *(x[:, replayed + start : replayed + end] for x in fed))
            outputs.append(y)
            for at, blocks in ((certain, span.block), (snapshot_at, span.snapshot_block)):
                for state, new in zip(states, current, strict=True) if at == end else ():
                    state[blocks] = new.reshape(-1, *state.shape[1:]).to(state.dtype)
        out[tokens] = torch.cat(outputs, dim=1)[:, replayed:].to(out.dtype)
    return out
