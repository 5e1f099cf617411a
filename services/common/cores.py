"""Lets the CPU workers of one `baton up` use the cores that the others leave idle.

Giving all cores to each would be simpler, but two busy workers' threads then spin against each
other, which halves their throughput.
"""

import contextlib
import json
import math
import mmap
import os
import time
from collections.abc import Iterator
from pathlib import Path

CORE_SHARE_VARIABLE = "BATON_CORE_SHARE"
_BETWEEN_STEPS_SECONDS = 0.02  # a worker counts as busy for this long after a step
_ENTRY_BYTES = 8


def make_core_shares(path: Path, workers: int, cores: int) -> list[str]:
    """Creates the shared table, and returns each worker's value of `CORE_SHARE_VARIABLE`."""
    path.write_bytes(bytes(workers * _ENTRY_BYTES))
    return [json.dumps([str(path), index, cores]) for index in range(workers)]


class CoreShare:
    """One worker's entry in a memory-mapped table of the times until which workers are busy."""

    def __init__(self, share: str, own_threads: int) -> None:
        path, self._index, self._cores = json.loads(share)
        self._own_threads = own_threads
        with open(path, "r+b") as file:
            self._busy_until = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._busy_until[self._index] = 0  # a restarted worker may have died during a step

    @classmethod
    def of_process(cls, own_threads: int) -> "CoreShare | None":
        return cls(share, own_threads) if (share := os.environ.get(CORE_SHARE_VARIABLE)) else None

    @contextlib.contextmanager
    def step(self) -> Iterator[int]:
        """Marks this worker as busy for one step, and yields the number of threads to use."""
        self._busy_until[self._index], now = math.inf, time.time()
        busy = sum(until > now for until in self._busy_until)
        try:
            yield max(self._cores // busy, self._own_threads)
        finally:
            self._busy_until[self._index] = time.time() + _BETWEEN_STEPS_SECONDS
