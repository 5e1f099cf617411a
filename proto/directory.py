"""What a worker publishes about itself in Redis."""

from typing import Literal

from msgspec import Struct, field

from baton.proto.control import WorkerRole

# The fastest memory in which a worker has a block.
Tier = Literal["device", "host"]


class WorkerInfo(Struct, frozen=True, kw_only=True):
    id: str  # new at every start, so that a restarted worker inherits no stale entries
    role: WorkerRole
    address: str  # of the control socket
    pid: int
    tp: int = 1
    pp: int = 1
    protocol: int  # `PROTOCOL_VERSION`, which is also part of the fingerprint
    model: str
    config_digest: str  # a gateway uses only the workers that have its own config.json
    fingerprint: str  # workers with the same one can exchange KV, and hash blocks alike
    vocab_size: int
    max_model_len: int
    block_size: int
    # True if the cache does not keep a state for every token, as with a sliding window or recurrent
    # layers. The worker may then be unable to continue from a prefix that the index lists for it.
    drops_old_state: bool = field(default=False, name="slides")
    version: str = ""  # of Baton
    kv_addresses: tuple[str, ...] = ()  # of each rank's data socket
    # The digest of the weights. A fleet serves only one. Empty for a worker of 0.1.0.
    weights: str = ""
    started: float = 0  # Unix time
    # The tasks that the router may send here. They are plain strings, so that a gateway can read
    # those of a later release. The default is for a worker of 0.1.0, which publishes none.
    tasks: tuple[str, ...] = ("generate", "embed")
    task_refusals: dict[str, str] = {}  # why it lacks some other tasks, for the client's error
    packs_inputs: bool = False  # True for an encoder, whose jobs may have `Pooling.lengths`
    # The kinds of media that it reads. A worker of 0.1.0 would ignore them, and it lists none.
    modalities: tuple[str, ...] = ()
    takes_marks: bool = False  # True if it understands a `Mark`
    features: tuple[str, ...] = ()  # see `SamplingParams.features`
    tower: str = ""  # workers with the same one can send each other their towers' outputs
