"""The interface of every way to move KV between two ranks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from baton.kernels.backend import Kernels
from baton.kernels.cache import Cache


class UnavailableError(Exception):
    """This connector cannot serve here, or cannot reach that peer. The message says why."""


@dataclass(frozen=True)
class Pool:
    """One rank's KV, and the means to copy it."""

    cache: Cache
    kernels: Kernels

    def enter_thread(self) -> None:
        """Gives this thread's copies a stream of their own, which goes ahead of the steps."""
        if self.cache.device.type == "cuda":
            torch.cuda.set_device(self.cache.device)
            torch.cuda.set_stream(torch.cuda.Stream(priority=-1))  # type: ignore[no-untyped-call]

    def mark(self) -> torch.cuda.Event | None:
        """Stands for the device work that this thread has enqueued so far."""
        if self.cache.device.type != "cuda":
            return None
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record()
        return event

    def finish_copies(self) -> None:
        if event := self.mark():
            event.synchronize()


class Piece(NamedTuple):
    """Some tokens of some heads of one group. Heads are numbered across all ranks."""

    group: int
    heads: range
    source_slots: NDArray[np.int32]
    target_slots: NDArray[np.int32]


class Writer(ABC):
    """The sending end of one pair of ranks. One thread uses it."""

    piece_bytes: int  # the size of piece that suits it

    @abstractmethod
    def write(self, piece: Piece) -> memoryview | None:
        """Returns the payload of the piece's message, or None if the piece is already in place.

        Whether it returns or raises, it no longer reads its own pool or writes the other.
        """

    def close(self) -> None:  # noqa: B027 (most have nothing to close)
        pass


class Connector(ABC):
    """Its constructor raises `UnavailableError` where it cannot work at all."""

    name: ClassVar[str]
    # Whether a sender writes into the receiver's pool itself. Then no timeout can stop the write.
    one_sided: ClassVar[bool]

    def __init__(self, pool: Pool) -> None:
        self.pool = pool

    def offer(self) -> bytes:
        """What a sender must know to reach this rank."""
        return b""

    @abstractmethod
    def connect(self, offer: bytes, heads: list[range]) -> Writer:
        """To the rank that made `offer` and holds `heads`. Raises `UnavailableError`."""

    def read(self, payload: memoryview, group: int, heads: range, slots: NDArray[np.int32]) -> None:
        """Stores a payload from `Writer.write`. Raises ValueError if it is malformed."""
        raise ValueError(f"{self.name} sends no payload")
