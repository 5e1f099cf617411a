"""The interface of every way to move KV between two ranks."""

import contextlib
import ipaddress
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple
from urllib.parse import urlsplit

from torch import Tensor

from baton.kernels.state.pool_layout import PoolLayout
from baton.kv_transfer.plan import Region
from baton.kv_transfer.pool import Pool, Slots


class UnavailableError(Exception):
    """This connector cannot serve here, or cannot reach that peer. The message says why."""


def curve_secret(secret: str | None, encrypt: bool | None, host: str) -> str | None:
    """The secret that encrypts the data socket advertised on `host`, or None for plain TCP.

    By default only a loopback address is plain. Both ends must decide alike, so a name is never
    resolved: a host's own name often stands for loopback there alone.
    """
    if encrypt is None:
        encrypt = True
        with contextlib.suppress(ValueError):
            encrypt = not ipaddress.ip_address(host).is_loopback
    return secret if encrypt else None


@dataclass(frozen=True, kw_only=True)
class Options:
    address: str  # of this rank's data socket, as others know it
    connector: str = "auto"
    timeout: float = 3.0
    secret: str | None = None
    encrypt: bool | None = None  # as --encrypt-kv
    require_rdma: bool = False

    def curve_secret_for(self, address: str) -> str | None:
        return curve_secret(self.secret, self.encrypt, urlsplit(address).hostname or "")


class Piece(NamedTuple):
    """Some tokens of a region."""

    region: Region
    source_slots: Slots
    target_slots: Slots


class Writer(ABC):
    """The sending end of one pair of ranks. One thread uses it."""

    # Whether it writes into the receiver's pool itself. Then no timeout can stop a write.
    one_sided: ClassVar[bool]
    # Whether `write` only enqueues a copy on this thread's stream, which `Pool.finish` waits for.
    enqueues = False
    uses_socket = False  # True if the KV itself travels on the data socket, which may encrypt it
    manner: str  # for the log
    piece_bytes: int  # the size of piece that suits it

    @abstractmethod
    def write(self, piece: Piece) -> memoryview | bytes | None:
        """Returns the payload of the piece's message, or None if the piece is already in place."""

    def still_writing(self) -> bool:
        """After `write` has raised: whether some of that piece may yet land."""
        return False

    def close(self) -> None:  # noqa: B027 (most have nothing to close)
        pass


class Connector(ABC):
    """Its constructor raises `UnavailableError` where it cannot work at all."""

    name: ClassVar[str]

    def __init__(self, pool: Pool, options: Options) -> None:
        self.pool, self.options = pool, options

    def offer(self) -> bytes:
        """What a sender must know to reach this rank."""
        return b""

    @abstractmethod
    def connect(self, offer: bytes, peer: PoolLayout) -> Writer:
        """To the rank that made `offer`, whose pool is `peer`. Raises `UnavailableError`."""

    def read(self, payload: memoryview, size: int) -> Tensor:
        """The `size` packed bytes that a payload stands for. Raises ValueError."""
        raise ValueError(f"{self.name} sends no payload")
