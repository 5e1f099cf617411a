"""The transfer commands that a worker's first rank sends to every rank, and their events.

In these messages, `job` is the id of one cache group's transfer.
"""

from msgspec import Struct

from baton.proto.disk import DiskCommand, DiskEvent
from baton.proto.kv import Destination, Endpoint
from baton.proto.media import RunTower
from baton.proto.steps import Moves, Steering, StepPlan
from baton.proto.weights import RankDone, WeightsJob


class RankEndpoints(Struct, frozen=True):
    """A rank's data sockets. It is the first message of a rank that has started."""

    kv: Endpoint
    media: Endpoint | None  # for towers' outputs


class Expect(Struct, frozen=True, tag=True):
    """Tells a rank to accept a transfer's tokens into `blocks`. The first block holds `start`."""

    job: int
    start: int
    end: int
    blocks: list[int]
    group: int = 0  # the cache group


class Forget(Struct, frozen=True, tag=True):
    """Tells a rank to abandon a transfer. A complete one needs no `Forget`."""

    job: int


class Send(Struct, frozen=True, tag=True):
    """Tells a rank to send tokens from `blocks`, as the steps launched so far write each layer."""

    job: int
    start: int
    end: int
    blocks: list[int]
    destination: Destination
    own_ranks: tuple[Endpoint, ...]
    group: int = 0


class Arrived(Struct, frozen=True, tag=True):
    """The rank has all tokens before `end`. A transfer's first `Arrived` confirms its `Expect`."""

    job: int
    rank: int
    end: int
    size: int = 0  # bytes since the previous `Arrived`
    intact: bool | None = None  # True if those match their checksum; None if they had none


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
Command = StepPlan | Steering | Moves | RunTower | TransferCommand | DiskCommand | WeightsJob
Event = Arrived | Released | Sent | Dropped | DiskEvent | RankDone
