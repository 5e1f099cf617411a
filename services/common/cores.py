"""Lets the CPU workers of one `baton up` use the cores that the others leave idle.

Giving all cores to each would be simpler, but two busy workers' threads then spin against each
other, which halves their throughput.

A step keeps its threads to its end, though, so a worker may begin to decode while another holds all
cores for prompts. It then pauses between steps, so that it takes only its requests' share of them.
"""

import contextlib
import json
import math
import mmap
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

CORE_SHARE_VARIABLE = "BATON_CORE_SHARE"
_BETWEEN_STEPS_SECONDS = 0.02  # a worker counts as busy for this long after a step
_LONGEST_PAUSE_SECONDS, _POLL_SECONDS = 0.1, 0.005
_ENTRY_BYTES = 24


def make_core_shares(path: Path, workers: int, cores: int) -> list[str]:
    """Creates the shared table, and returns each worker's value of `CORE_SHARE_VARIABLE`."""
    path.write_bytes(bytes(workers * _ENTRY_BYTES))
    return [json.dumps([str(path), index, cores]) for index in range(workers)]


class CoreShare:
    """One worker's entry in a memory-mapped table.

    It has the time until which the worker is busy, the prompts for which it holds all cores, and
    its process id. A worker that died during a step has left the first two set.
    """

    def __init__(self, share: str, own_threads: int) -> None:
        path, self._index, self._cores = json.loads(share)
        self._own_threads, self._decoding_seconds = own_threads, 0.0
        with open(path, "r+b") as file:
            table = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._busy_until, self._prompts, self._pids = table[::3], table[1::3], table[2::3]
        self._busy_until[self._index] = self._prompts[self._index] = 0
        self._pids[self._index] = os.getpid()

    @classmethod
    def of_process(cls, own_threads: int) -> "CoreShare | None":
        return cls(share, own_threads) if (share := os.environ.get(CORE_SHARE_VARIABLE)) else None

    @contextlib.contextmanager
    def step(self, prompts: int = 0) -> Iterator[int]:
        """Marks this worker as busy for one step, and yields the number of threads to use."""
        self._busy_until[self._index], now = math.inf, time.time()
        busy = sum(until > now and self._lives(at) for at, until in enumerate(self._busy_until))
        self._prompts[self._index] = prompts if busy == 1 else 0
        try:
            yield max(self._cores // busy, self._own_threads)
        finally:
            self._prompts[self._index], end = 0, time.time()
            self._busy_until[self._index] = end + _BETWEEN_STEPS_SECONDS
            self._decoding_seconds = 0 if prompts else end - now

    def give_way(self, decodes: int, max_gap: float, may_wait: Callable[[], bool]) -> None:
        """After a step of `decodes`, pauses while more prompts than that hold all cores.

        A token costs much less in a batch, so all end sooner if those prompts join it sooner.
        """
        # During its steps this worker has about half of the cores.
        seconds, prompts = self._decoding_seconds, self._held_for()
        fair = seconds * (prompts - decodes) / (2 * decodes)
        # The rest of the gap is left for the next step, which may take longer than the last.
        end = time.monotonic() + min(fair, _LONGEST_PAUSE_SECONDS, max_gap - 2 * seconds)
        while (left := end - time.monotonic()) > 0 and self._held_for() and may_wait():
            time.sleep(min(left, _POLL_SECONDS))

    def _held_for(self) -> float:
        """The number of prompts for which a worker holds all cores."""
        held = (count for at, count in enumerate(self._prompts) if count and self._lives(at))
        return max(held, default=0)

    def _lives(self, index: int) -> bool:
        try:
            os.kill(int(self._pids[index]), 0)
        except OSError:  # it has ended, and its id may now be another user's
            return False
        return True
