"""Tells the kernels of recurrent layers what to do with each span of a batch.

A long span is cut into chunks, each computed as a matrix. A short one goes token by token, and its
last tokens may be *tentative*: drafts, or a token that may have to be fed again. Those must not
stay in the state. So the kernel stores the state before them, and *records* their inputs. The
row's next step begins by *replaying* as many records as were accepted, which only the device knows:

    for i in range(-replayed, count):
        inputs = records[replay_slot + i] if i < 0 else x[first + i]
        advance the state; if i >= 0, write the output of token first + i
        if i + 1 == certain: store the state in block
        if i + 1 == snapshot_at: store the state in snapshot_block
        if i >= certain: records[record_slot + i] = inputs

No step writes a record that it reads, so programs that share an input need not wait for each other.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from baton.kernels.attention.plan import Ints, Spans, expand
from baton.kernels.state.rows import MAX_RUN

CHUNK = 64  # tokens
NEVER = -MAX_RUN - 1  # a `snapshot_at` that no token reaches


class SpanItem(NamedTuple):
    """The columns of `RecurrentBatch.short` and `.long`, as scalars or as vectors."""

    first: Any  # token
    count: Any  # 0 for padding, and for a short span of a sequence that has ended
    block: Any  # of the state. Block 0 belongs to nobody.
    has_state: Any  # 0: start from zeros, whatever the block holds
    replayed: Any
    replay_slot: Any
    certain: Any  # the span's tokens that are not tentative; in a long span, all
    record_slot: Any
    snapshot_at: Any  # `NEVER` in a long span, whose snapshot is copied after the step
    snapshot_block: Any  # 0 if none is due
    first_chunk: Any  # of a long span


class PlannedSpan(NamedTuple):
    """What the host knows of a span. `locate_spans` makes a `SpanItem` of it on the device."""

    first: Any
    count: Any
    row: Any
    offset: Any  # of the first token, from the row's length
    tentative: Any
    record_offset: Any  # of its first record, among those that the step writes
    first_chunk: Any


class ChunkItem(NamedTuple):
    """The columns of `RecurrentBatch.chunks`."""

    first: Any  # token
    left: Any  # tokens from here to the end of its span; 0 for padding
    before: Any  # tokens of its span before it
    span: Any  # its index in `RecurrentBatch.long`


class RecurrentBatch(NamedTuple):
    """A step's work for recurrent layers: dense int32 matrices with a row for each item."""

    short: Tensor  # spans of up to `MAX_RUN` tokens
    long: Tensor
    chunks: Tensor


def plan_recurrent(spans: Spans, tentative: Sequence[int]) -> tuple[Ints, Ints, Ints]:
    """The short and the long `PlannedSpan`s, and the `ChunkItem`s of the latter."""
    counts, unsure = spans.counts, np.array(tentative, np.int32)
    is_long = counts > MAX_RUN
    num_chunks = -(-counts // CHUNK) * is_long
    starts = (np.cumsum(each, dtype=np.int32) - each for each in (unsure, num_chunks))
    columns = PlannedSpan(spans.starts, counts, spans.rows, spans.offsets, unsure, *starts)
    items = np.stack(columns, axis=1)
    span, index = expand(num_chunks[is_long])
    long, before = PlannedSpan(*items[is_long][span].T), index * CHUNK
    chunks = ChunkItem(long.first + before, long.count - before, before, span)
    return items[~is_long], items[is_long], np.stack(chunks, axis=1)


def most_items(tokens: int, short_spans: int, long_spans: int) -> tuple[int, int, int]:
    """The lengths that `plan_recurrent`'s lists are padded to in a CUDA graph."""
    return short_spans, long_spans, tokens // CHUNK + long_spans if long_spans else 0
