"""The messages with which a gateway pauses workers, puts them to sleep and replaces their weights.

A `WeightsJob` has one operation, and its `Ended` has the error, or each rank's result in a JSON
list. Only a worker whose status has a `WeightsStatus` knows these messages.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

PauseMode = Literal["abort", "wait", "keep"]  # what becomes of running requests
MemoryTag = Literal["weights", "kv_cache"]
# finishing: the worker takes only the jobs of requests that have begun. closed: it takes none.
Phase = Literal["serving", "finishing", "closed"]
# How a trainer packs tensors into broadcasts. vLLM went from "whole" to "aligned" in 0.35.
Packing = Literal["none", "whole", "aligned", "unknown"]
Size = Annotated[int, Meta(ge=0, lt=2**48)]

CLOSE_SECONDS = 600  # the longest wait for running requests
NO_SLEEP_MODE = "levels 1 and 2 need workers that were started with --enable-sleep-mode"


class Update(Struct, frozen=True):
    """One replacement of a fleet's weights."""

    weights: str  # their identity
    stamp: int  # larger for each later update
    origin: str  # the identity of the weights that the fleet started with
    path: str = ""  # from which a worker that has missed it can load it; empty for a trainer's


class WeightsStatus(Struct, frozen=True, omit_defaults=True):
    """What may change in a worker's `WorkerInfo`, and whether the worker takes jobs."""

    weights: str
    fingerprint: str
    tower: str = ""
    update: Update | None = None  # None while it has the weights that it started with
    phase: Phase = "serving"
    is_stale: bool = False  # True if it must not serve until it gets new weights
    is_outgoing: bool = False  # True while it serves on and waits for its turn in an update
    is_paused: bool = False
    pause_stamp: int = 0  # that of the last `Pause` or `Resume`
    is_asleep: bool = False
    shares: str = ""  # equal for the workers whose weights are the same memory


class Describe(Struct, frozen=True, tag="Describe"):
    """Asks each rank for its `Description`, as JSON."""


class Description(Struct, frozen=True):
    dtype: str
    quantization: str | None  # of the checkpoint, so a trainer's dense tensors would not fit
    max_loras: int  # 0 without LoRA
    max_lora_rank: int
    card: str  # its UUID, or empty on a CPU


class Pause(Struct, frozen=True, tag="Pause"):
    """Stops a worker from taking jobs. It ends when no job is left."""

    mode: PauseMode
    clears_cache: bool
    stamp: int  # larger for each later `Pause` or `Resume`


class Resume(Struct, frozen=True, tag="Resume"):
    stamp: int


class Sleep(Struct, frozen=True, tag="Sleep"):
    """Puts a worker to sleep.

    Level 0 frees nothing, 1 keeps the weights in host memory, and 2 discards them.
    """

    level: int
    mode: PauseMode


class Wake(Struct, frozen=True, tag="Wake"):
    tags: tuple[MemoryTag, ...] = ("weights", "kv_cache")


class Join(Struct, frozen=True, tag="Join"):
    """Makes the worker's ranks members of a trainer's broadcast group, from `first_rank` on."""

    host: str
    port: int
    first_rank: int
    world_size: int
    backend: Literal["nccl", "gloo"] | None  # None is NCCL on a GPU, and gloo on a CPU
    packing: Packing
    buffer_bytes: int


class Begin(Struct, frozen=True, tag="Begin"):
    """Drops any tensors that a trainer has sent, and expects new ones."""


class Discard(Struct, frozen=True, tag="Discard"):
    leaves_group: bool = False


class TensorInfo(Struct, frozen=True, array_like=True):
    name: str
    dtype: str
    shape: tuple[Size, ...]


class Receive(Struct, frozen=True, tag="Receive"):
    """Receives tensors by broadcast. With none named, they are those of the last `Receive`."""

    tensors: tuple[TensorInfo, ...]
    source: int = 0
    is_packed: bool | None = None  # older trainers say it here, and then pack "whole"


class IpcHandle(Struct, frozen=True, array_like=True):
    handle: bytes  # of the allocation
    offset: Size  # of the tensor in it, in bytes
    counter: tuple[bytes, Size]  # by which torch tells the trainer that the tensor is not in use


class Map(Struct, frozen=True, tag="Map"):
    """Maps tensors that lie in a trainer's memory. Each has a handle for each card, by UUID."""

    tensors: tuple[TensorInfo, ...]
    handles: tuple[dict[str, IpcHandle], ...]
    releasing_ranks: tuple[int, ...] = ()  # those that lower the counters: one on each card


class Claim(Struct, frozen=True, tag="Claim"):
    """Reserves the worker for one update, until `Release` or until this job is cancelled.

    An empty `Output` grants it. If another update has the worker, the job ends as "busy".
    """

    serves_on: bool


class Open(Struct, frozen=True, tag="Open"):
    """Readies a checkpoint, or with no `path` a trainer's tensors. The result is their identity."""

    claim: int
    path: str


class Close(Struct, frozen=True, tag="Close"):
    """Closes a worker to jobs for an update. It ends when no job is left."""

    claim: int
    mode: PauseMode


class Check(Struct, frozen=True, tag="Check"):
    """Loads what `Open` has readied, and writes nothing."""

    claim: int


class Write(Struct, frozen=True, tag="Write"):
    claim: int
    update: Update


class Release(Struct, frozen=True, tag="Release"):
    claim: int


class Outdate(Struct, frozen=True, tag="Outdate"):
    """Tells a worker that it has missed the update `stamp`, so that no gateway ever uses it."""

    stamp: int


ClaimedOperation = Open | Close | Check | Write | Release
TransferOperation = Join | Begin | Receive | Map | Discard
PauseOperation = Pause | Resume | Sleep | Wake
Operation = Describe | Claim | Outdate | PauseOperation | ClaimedOperation | TransferOperation


class WeightsJob(Struct, frozen=True, tag="WeightsJob"):
    """A worker's first rank also passes it on to all ranks, where they have a part in it."""

    job: int
    operation: Operation


class RankDone(Struct, frozen=True, tag=True):
    """One rank has done its part of a `WeightsJob`."""

    job: int
    rank: int
    result: str = ""
    error: str = ""
