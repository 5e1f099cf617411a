"""Adapters in host memory. They are read on other threads, when a request first names them."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakValueDictionary

from baton.proto.adapters import Factors
from baton.proto.control import AdapterUse
from baton.proto.sampling import Adapter, SamplingParams

_READING_THREADS = 2
_KEPT_A_SLOT = 4


@dataclass(frozen=True, eq=False)
class HeldAdapter:
    """An adapter's weights. A sequence's reference keeps them alive after the cache drops them."""

    digest: str
    factors: list[Factors]


class _Sequence(Protocol):
    params: SamplingParams
    row: int | None


class AdapterCache:
    """Keeps the most recently used adapters. Use it from one thread."""

    def __init__(self, read_factors: Callable[[Adapter], list[Factors]], slots: int) -> None:
        self._read_factors, self._size = read_factors, _KEPT_A_SLOT * slots
        self._slots = slots
        self._readers = ThreadPoolExecutor(_READING_THREADS)
        self._reads: dict[str, Future[HeldAdapter]] = {}  # the least recently used first
        self._alive: WeakValueDictionary[str, HeldAdapter] = WeakValueDictionary()

    @property
    def digests(self) -> list[str]:
        return [digest for digest, read in self._reads.items() if _succeeded(read)]

    def use_by(self, sequences: Iterable[_Sequence]) -> AdapterUse:
        """The adapters of running and of waiting sequences, for the metrics."""
        running: set[str] = set()
        waiting: set[str] = set()
        for seq in sequences:
            if seq.params.adapter:
                (waiting if seq.row is None else running).add(seq.params.adapter.digest)
        return AdapterUse(self._slots, list(running), list(waiting))

    def read(self, adapter: Adapter) -> Future[HeldAdapter]:
        """Starts to read an adapter. Callers share the future, so none may cancel it.

        The future raises SetupError for an adapter that cannot be served.
        """
        read = self._reads.pop(adapter.digest, None)
        if read is None or _failed(read):
            read = self._readers.submit(self._read, adapter)
        self._reads = {digest: each for digest, each in self._reads.items() if not _failed(each)}
        if len(self._reads) >= self._size:
            del self._reads[next(iter(self._reads))]
        self._reads[adapter.digest] = read
        return read

    def drop(self, adapter: Adapter) -> None:
        self._reads.pop(adapter.digest, None)

    def _read(self, adapter: Adapter) -> HeldAdapter:
        digest = adapter.digest
        held = self._alive.get(digest) or HeldAdapter(digest, self._read_factors(adapter))
        return self._alive.setdefault(digest, held)


def _succeeded(read: Future[HeldAdapter]) -> bool:
    return read.done() and read.exception() is None


def _failed(read: Future[HeldAdapter]) -> bool:
    return read.done() and read.exception() is not None
