"""The messages by which all processes of one worker meet, agree and end. Ranks are global here."""

from msgspec import Struct

from baton.proto.lockstep import LockstepMessage


class Member(Struct, frozen=True):
    """One process of the worker."""

    rank: int
    host: str  # for messages, such as "host 1 (gpu-b at 10.0.0.2)"
    address: str  # of its mailbox


class Hello(Struct, frozen=True, tag=True):
    """Announces a rank to rank 0. It is repeated until a `Roll` lists every rank."""

    member: Member
    facts: dict[str, str]  # what all hosts must agree on, by the name that an operator knows


class Roll(Struct, frozen=True, tag=True):
    """The members that have arrived at rank 0."""

    members: list[Member]


class Share(Struct, frozen=True, tag=True):
    """One rank's part of a gather."""

    rank: int
    value: bytes


class Shared(Struct, frozen=True, tag=True):
    """The result of a gather, by rank."""

    values: list[bytes]


class Posted(Struct, frozen=True, tag=True):
    """A command to a rank, or its event, where no pipe connects the two processes."""

    frame: bytes


class DrainAll(Struct, frozen=True, tag=True):
    """Asks a replica's first rank to drain."""


class Finished(Struct, frozen=True, tag=True):
    """Tells rank 0 that a replica has left the fleet."""

    rank: int


class End(Struct, frozen=True, tag=True):
    """Ends every process. Rank 0 passes it on."""

    error: str | None = None


WorldMessage = Hello | Roll | Share | Shared | Posted | DrainAll | Finished | End | LockstepMessage
