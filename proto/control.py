"""Messages on a worker's control socket.

A client (a gateway, or a worker that wants a prompt computed) sends `ToWorker` messages and gets
`FromWorker` messages. Any of them may be lost when a connection breaks. `Ping` and `Status`
repair that: each side learns which jobs the other does not know.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.proto.kv import Destination
from baton.proto.sampling import MAX_CHOICES, Adapter, Logprob, SamplingParams, TokenId

Role = Literal["prefill", "decode", "both"]
State = Literal["ready", "draining", "stalled", "stopping"]
FinishReason = Literal["stop", "length"]
# busy: a queue is full. invalid: no worker like this one could serve it. lost: try elsewhere.
# recalled: as a `Recall` asked.
ErrorKind = Literal["busy", "invalid", "lost", "recalled"]
# Waiting for blocks to receive into, waiting to be computed, being computed, waiting for KV.
Stage = Literal["blocks", "queue", "compute", "transfer"]
ChoiceIndex = Annotated[int, Meta(ge=0, lt=MAX_CHOICES)]


class Generate(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    """Continue from `prompt + output`, once for each of `choices`."""

    job: int  # random, and new for every attempt
    prompt: Annotated[list[TokenId], Meta(min_length=1)]
    params: SamplingParams
    output: list[TokenId] = []
    choices: Annotated[tuple[ChoiceIndex, ...], Meta(min_length=1, max_length=MAX_CHOICES)] = (0,)
    # The control address of a worker that should compute these tokens' KV and the next token.
    source: str | None = None
    # Makes this a fetch: give one token for each choice, and push the KV there as it is computed.
    destination: Destination | None = None
    # The control address of a worker to ask for a cached prefix, before computing the rest.
    prefix_from: str | None = None
    # Only a gateway of 0.1.0 sets this. It sends the source an early copy of a job, whose own id is
    # here. A worker ends that copy at once, so as not to compute the prompt twice.
    head_start: int | None = None
    admitted: bool = False  # its request has been let in already, so a full queue takes it too
    # It ends as "busy" if nobody has begun to compute it this long after it arrived.
    max_queue_seconds: float | None = None
    checksum: bool = False  # compare the KV that comes from `source` with what is there

    @property
    def hands_over(self) -> bool:
        return self.destination is not None


class Lend(Struct, frozen=True, tag=True):
    """Push what is here of `tokens`, cached or in use. It computes nothing, so it never queues.

    Where a window leaves tokens out, a part is of no use, so its end is only reported.
    """

    job: int
    tokens: list[TokenId]
    destination: Destination
    scope: str = ""  # as `SamplingParams` has it


Chore = Literal[
    "reset-prefix-cache", "start-profile", "stop-profile", "load-adapter", "unload-adapter"
]


class Operate(Struct, frozen=True, tag=True):
    """An operator's job. It has no outputs, and its `Ended` holds any path or complaint."""

    job: int
    chore: Chore
    adapter: Adapter | None = None


class Cancel(Struct, frozen=True, tag=True):
    job: int
    choice: int | None = None  # None cancels the whole job


class Recall(Struct, frozen=True, tag=True):
    """End a job whose source has not been asked for anything yet. Any other goes on."""

    job: int


class Ping(Struct, frozen=True, tag=True):
    """Renews the lease on `jobs`. The client's other jobs are cancelled."""

    jobs: list[int]


class Drain(Struct, frozen=True, tag=True):
    """Say "draining" from now on, and exit when no job is left or the time for that is over."""

    worker: str  # any other ignores it, such as a successor on the same port


class SetRole(Struct, frozen=True, tag=True):
    role: Role
    worker: str


class Output(Struct, array_like=True, omit_defaults=True):
    """One or more new tokens of one choice. A stop token is included."""

    job: int
    choice: int
    position: int  # how many output tokens came before these
    tokens: list[int]
    finish: FinishReason | None = None
    logprobs: list[Logprob] | None = None  # one for each of `tokens`
    # These two come with the first output of a job's first choice.
    cached_tokens: int | None = None  # tokens that nobody had to compute
    prompt_logprobs: list[Logprob] | None = None  # for prompt[1:]
    # Seconds spent in the stages that have ended since this choice's last output. They add up.
    stages: dict[Stage, float] | None = None
    embedding: bytes | None = None  # little-endian float32, not normalised


class Ended(Struct, frozen=True, array_like=True):
    """The last word on a job. Without an error, every choice is finished and all KV is sent."""

    job: int
    error: ErrorKind | None = None
    message: str = ""
    sent_tokens: int = 0  # of a `Lend`: the end of what is here
    intact: bool | None = None  # whether the checksums matched, if any were compared


class Report(Struct, tag=True):
    outputs: list[Output] = []
    ended: list[Ended] = []


class KvRoute(Struct, frozen=True):
    """How one rank's last send to a worker went."""

    way: str  # the connector, or empty if none reached it
    error: str | None
    bytes_per_s: float


class Load(Struct, kw_only=True):
    """A worker's gauges, then its counters."""

    running: int = 0
    waiting: int = 0  # queued, or waiting for KV from another worker
    queued_tokens: int = 0  # prompt tokens still to compute here
    blocks_total: int = 0
    blocks_held: int = 0  # by requests or transfers; merely cached blocks do not count
    blocks_quarantined: int = 0
    # In tokens a second, as lately measured here. 0 until then.
    prefill_rate: float = 0
    transfer_rate: float = 0  # of the KV that this worker sends
    kv_routes: dict[str, KvRoute] = {}  # to the latest receivers, by their first data socket

    prefill_tokens: int = 0
    # Prompt tokens that were to be computed here, and were found instead.
    device_hit_tokens: int = 0
    host_hit_tokens: int = 0
    borrowed_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    kv_bytes_received: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    drafted_by_position: list[int] = []
    accepted_by_position: list[int] = []
    dropped_frames: int = 0
    dropped_log_lines: int = 0


class AdapterUse(Struct, frozen=True):
    """The adapters that a worker's requests need, by digest."""

    slots: int  # how many adapters one step can have
    running: list[str]
    waiting: list[str]


class Status(Struct, frozen=True, tag=True):
    """The answer to a `Ping`."""

    worker: str
    state: State
    load: Load
    unknown_jobs: list[int] = []  # named in the ping, but not held here
    role: Role | None = None  # newer than what Redis lists
    rows: int | None = None  # how many sequences it can run at once
    queue: int = 0  # sequences that wait for a row, for blocks or for their turn
    adapters: list[str] | None = None  # the digests of those it holds; None without --enable-lora
    adapter_use: AdapterUse | None = None


ToWorker = Generate | Lend | Operate | Cancel | Recall | Ping | Drain | SetRole
FromWorker = Report | Status
