"""The kernels that read and extend the rows. Their twins are dozens of tiny operations each."""

from array import array

import torch
from torch import Tensor

from baton.kernels.cpu.language import (
    Pointer,
    Value,
    Variable,
    integer,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from baton.kernels.cpu.threads import address, kernel
from baton.kernels.state.rows import MAX_RUN, STOP_IDS_WIDTH, TRASH_SLOT, Rows, Samples


def columns_of(rows: Rows) -> "array[int]":
    """The addresses of the columns, then the stride of a row. Keep it until the kernel has run."""
    return array("q", [*map(address, rows), rows.stride])


class Row:
    """One row, in a kernel. `columns` is the address of `columns_of`."""

    def __init__(self, columns: Value, index: Value) -> None:
        self._columns = Pointer(columns, torch.int64)
        self._start = index * (self._columns + len(Rows._fields)).load()

    def __call__(self, name: str, dtype: torch.dtype = torch.int32) -> Pointer:
        return Pointer((self._columns + Rows._fields.index(name)).load(), dtype) + self._start


def entry(vector: Value, index: Value) -> Value:
    return (Pointer(vector, torch.int32) + index).load()


def prepare_inputs(
    rows: Rows, token_rows: Tensor, offsets: Tensor, block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    columns, given = columns_of(rows), (token_rows.int().contiguous(), offsets.int().contiguous())
    ids, positions, slots = (torch.empty_like(given[0]) for _ in range(3))
    vectors = map(address, (*given, ids, positions, slots))
    _prepare(block_size=block_size)(len(ids), columns.buffer_info()[0], *vectors)
    return ids, positions, slots


@kernel
def _prepare(
    token: Value,
    columns: Value,
    rows: Value,
    offsets: Value,
    ids: Value,
    positions: Value,
    slots: Value,
    *,
    block_size: int,
) -> None:
    row = Row(columns, entry(rows, token))
    wanted, end = row("length").load() + entry(offsets, token), row("limit").load() - 1
    position = maximum(minimum(wanted, end - 1), 0)
    slot = (row("block_table") + position // block_size).load() * block_size + position % block_size
    slot = where((wanted >= 0) & (wanted < end), slot, TRASH_SLOT)
    found = (row("tokens") + position).load(), position, slot
    for out, value in zip((ids, positions, slots), found, strict=True):
        (Pointer(out, torch.int32) + token).store(value)


def accept(tokens: Tensor, rows: Rows, samples: Samples) -> Tensor:
    columns, counts = columns_of(rows), torch.empty(len(tokens), dtype=torch.int32)
    given = [each.int().contiguous() for each in (tokens, samples.rows, samples.runs)]
    _accept()(len(tokens), columns.buffer_info()[0], *map(address, (*given, counts)))
    return counts


@kernel
def _accept(
    first: Value, columns: Value, tokens: Value, rows: Value, runs: Value, counts: Value
) -> None:
    row, count = Row(columns, entry(rows, first)), Variable(integer(0))
    length, limit = row("length").load(), row("limit").load()
    for step in loop(0, where(length < limit, minimum(entry(runs, first), MAX_RUN), 0)):
        drawn, draft = entry(tokens, first + step), row("tokens") + length + step
        with when(count.get() < 1):
            ends = Variable(length + step + 1 >= limit)
            for stop in loop(0, STOP_IDS_WIDTH):
                ends.set(ends.get() | (row("stop_ids") + stop).load().equals(drawn))
            with when(ends.get() | draft.load().differs(drawn) | (step + 1 >= entry(runs, first))):
                count.set(step + 1)
                draft.store(drawn)
                row("length").store(length + step + 1)
                row("limit").store(where(ends.get(), integer(0), limit))
    (Pointer(counts, torch.int32) + first).store(count.get())
