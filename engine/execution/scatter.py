"""Writes runs of 32-bit values into a table on the device, with one upload and one kernel."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.execution.graphs import Graphs
from baton.kernels.state.cache import upload

# A run's first index in the flattened table, and its little-endian values.
Run = tuple[int, bytes]

_RECORDED_VALUES = 2048  # enough for a row that arrives with the KV of 30,000 tokens


class Scatter:
    def __init__(self, table: Tensor) -> None:
        self._cells = table.view(-1)
        self._graph: torch.cuda.CUDAGraph | None = None

    def write(self, runs: list[Run]) -> None:
        """Enqueues the writes. The runs must hold at least one value in all."""
        bits = np.frombuffer(b"".join(values for _, values in runs), "<i4")
        if self._graph and len(bits) <= _RECORDED_VALUES and not self._is_unread[0]:
            _lay_out(runs, bits, self._staged)
            self._is_unread[0] = True
            self._graph.replay()
        else:
            wide = _lay_out(runs, bits, np.empty((2, len(bits)), "<i8"))
            self._store(upload(wide, self._cells.device))

    def record(self, graphs: Graphs) -> None:
        """Records small writes as a CUDA graph. Call it while the table's first cell is still 0.

        After a pause a replay takes a tenth of the time, and a hand-over's first step waits for it.
        """
        staged = torch.zeros(2, _RECORDED_VALUES, dtype=torch.int64, pin_memory=True)
        is_unread = torch.zeros(1, dtype=torch.bool, pin_memory=True)
        self._staged, self._is_unread = staged.numpy(), is_unread.numpy()
        # Not from the graphs' shared memory, where an earlier stage's result may still lie.
        wide, false = self._buffers = (
            staged.to(self._cells.device),
            is_unread.to(self._cells.device),
        )

        def store() -> None:
            self._store(wide.copy_(staged, non_blocking=True))
            is_unread.copy_(false, non_blocking=True)

        self._graph, _ = graphs.record(store)

    def _store(self, wide: Tensor) -> None:
        """Writes `[2, entries]` of int64 indices and values. In that type it is one kernel."""
        index, values = wide
        self._cells.index_copy_(0, index, values.view(torch.int32)[::2])


def _lay_out(
    runs: list[Run], bits: NDArray[np.int32], wide: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Fills `[2, entries]` with indices and values. Spare entries repeat the last one."""
    end = 0
    for first, values in runs:
        start, end = end, end + len(values) // 4
        wide[0, start:end] = np.arange(first, first + end - start)
    wide[1, :end] = bits
    wide[:, end:] = wide[:, end - 1 : end]
    return wide
