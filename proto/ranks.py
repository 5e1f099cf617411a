"""Messages between the first rank of a worker, which schedules, and each of its ranks."""

from msgspec import Struct

from baton.proto.kv import Destination, Endpoint
from baton.proto.steps import Moves, Steering, StepPlan


class Expect(Struct, frozen=True, tag=True):
    """Take a transfer's tokens into `blocks`, which start with the block of `start`."""

    job: int
    start: int
    end: int
    blocks: list[int]
    group: int = 0  # of the cache; each travels as a transfer of its own


class Forget(Struct, frozen=True, tag=True):
    """Take no more of a transfer. One that has arrived whole needs none."""

    job: int


class Send(Struct, frozen=True, tag=True):
    """Push tokens from `blocks`, each layer once the steps launched so far have written it."""

    job: int
    start: int
    end: int
    blocks: list[int]
    destination: Destination
    own_ranks: tuple[Endpoint, ...]
    group: int = 0


class Arrived(Struct, frozen=True, tag=True):
    """The rank has all tokens before `end`. The first of these answers `Expect`."""

    job: int
    rank: int
    end: int
    size: int = 0  # bytes since the last of these
    intact: bool | None = None  # whether they match their checksum, if they came with one


class Released(Struct, frozen=True, tag=True):
    """Answers `Forget`, and comes again whenever `unsafe` shrinks."""

    job: int
    rank: int
    unsafe: list[int]  # blocks that a sender may still write


class Sent(Struct, frozen=True, tag=True):
    """The rank no longer reads the blocks of the `Send` that ends at `end`."""

    job: int
    rank: int
    end: int
    error: str | None = None
    seconds: float = 0  # spent moving it, without the wait for its step
    size: int = 0  # in bytes
    way: str = ""  # the connectors that carried it


class Dropped(Struct, frozen=True, tag=True):
    """A malformed frame came to a data socket."""


TransferCommand = Expect | Forget | Send
Command = StepPlan | Steering | Moves | TransferCommand
Event = Arrived | Released | Sent | Dropped
