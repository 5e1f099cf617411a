"""What a worker publishes about itself in Redis."""

from typing import Literal

from msgspec import Struct

from baton.proto.control import Role

# The fastest memory in which a worker has a block.
Tier = Literal["device", "host"]


class WorkerInfo(Struct, frozen=True, kw_only=True):
    id: str  # new at every start, so nothing of an earlier incarnation is taken for this one's
    role: Role
    address: str  # of the control socket
    pid: int
    tp: int = 1
    pp: int = 1
    protocol: int  # covered by the fingerprint
    model: str
    config_digest: str  # a gateway uses only the workers that have its own config.json
    fingerprint: str  # workers with the same one can exchange KV, and hash blocks alike
    vocab_size: int
    max_model_len: int
    block_size: int
    slides: bool = False  # if so, it may lack the windows of a prefix that the index lists
    version: str = ""  # of Baton
    kv_addresses: tuple[str, ...] = ()  # of each rank's data socket
    # The identity of its checkpoint. A fleet serves one. Empty from a release that had none.
    weights: str = ""
    started: float = 0  # Unix time
    # What it can be sent. These are plain strings, so that a gateway can read the tasks of a later
    # release. The default is for a release that published none.
    tasks: tuple[str, ...] = ("generate", "embed")
    task_refusals: dict[str, str] = {}  # why it lacks each other task, for the client's error
