"""The interface that every connector implements."""

import contextlib
import ipaddress
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple
from urllib.parse import urlsplit

from torch import Tensor

from baton.kernels.state.pool_layout import PoolLayout
from baton.kv_transfer.plan import Region
from baton.kv_transfer.pool import Pool, Slots

PIECES_IN_FLIGHT = 4  # payloads that a sender may have sent and not yet seen acknowledged
MAX_PIECE_BYTES = 16 * 2**20  # the largest payload that a data socket accepts


class UnavailableError(Exception):
    """A connector cannot work on this rank, or cannot reach a peer. The message says why."""


def encryption_secret(secret: str | None, encrypt: bool | None, host: str) -> str | None:
    """The secret that encrypts the data socket advertised on `host`, or None for plain TCP.

    By default only a loopback address is plain. Both ends must reach the same answer, so names are
    not resolved: a host's own name often means loopback on that host alone.
    """
    if encrypt is None:
        encrypt = True
        with contextlib.suppress(ValueError):
            encrypt = not ipaddress.ip_address(host).is_loopback
    return secret if encrypt else None


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags that concern one rank's transfers."""

    address: str  # of this rank's data socket, as others know it
    connector: str = "auto"
    timeout: float = 3.0
    secret: str | None = None
    encrypt: bool | None = None  # as --encrypt-kv
    require_rdma: bool = False

    def encryption_secret_for(self, address: str) -> str | None:
        return encryption_secret(self.secret, self.encrypt, urlsplit(address).hostname or "")


class Piece(NamedTuple):
    """The unit of one write: a region of some tokens, with their slots in both pools."""

    region: Region
    source_slots: Slots
    target_slots: Slots


class Writer(ABC):
    """The sending end of one pair of ranks. One thread uses it."""

    # True if it writes into the receiver's pool itself, so that the receiver cannot stop a write.
    # False if the KV travels as a payload on the data socket.
    one_sided: ClassVar[bool]
    # True if `write` only enqueues a copy on this thread's stream. `Pool.finish` waits for it.
    enqueues = False
    description: str  # for the log
    piece_bytes: int  # the largest piece to give `write`
    # Set while its path is not trusted. The receiver must then confirm the checksum of a first
    # piece, and this is called if it differs.
    on_damage: Callable[[], None] | None = None

    @abstractmethod
    def write(self, piece: Piece) -> memoryview | bytes | None:
        """Returns the payload of the piece's message, or None if the piece is already in place."""

    def still_writing(self) -> bool:
        """True if a `write` that raised may still change the receiver's pool."""
        return False

    def close(self) -> None:  # noqa: B027 (most have nothing to close)
        pass


class Connector(ABC):
    """One way to move KV. The constructor raises `UnavailableError` if it cannot work here."""

    name: ClassVar[str]

    def __init__(self, pool: Pool, options: Options) -> None:
        self.pool, self.options = pool, options

    def offer(self) -> bytes:
        """What a sender must know to reach this rank."""
        return b""

    @abstractmethod
    def connect(self, offer: bytes, peer: PoolLayout) -> Writer:
        """Opens a writer to the rank that made `offer`, whose pool has the layout `peer`.

        Raises `UnavailableError` if this connector cannot reach that rank.
        """

    def read(self, payload: memoryview, size: int) -> Tensor:
        """Turns a received payload into `size` bytes of packed KV. Raises ValueError."""
        raise ValueError(f"{self.name} sends no payload")
