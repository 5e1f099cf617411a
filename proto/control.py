"""The messages on a worker's control socket.

A client is a gateway, or a worker that pulls KV. It sends `ToWorker` messages and gets `FromWorker`
messages. Any of them may be lost when a connection breaks. `Ping` and `Status` repair that: each
side learns which jobs the other does not know.

Releases mix on this socket, so tags and field names are fixed, and new fields need defaults.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field, structs

from baton.proto.kv import Destination
from baton.proto.media import MediaItem
from baton.proto.sampling import MAX_CHOICES, Adapter, Logprob, SamplingParams, TokenId
from baton.proto.weights import WeightsJob, WeightsStatus

Role = Literal["prefill", "decode", "both"]
# An encode worker has no text model, so its role never changes. A gateway of 0.1.0 cannot read its
# entry in Redis, and so never sends it a job.
WorkerRole = Literal[Role, "encode"]
State = Literal["ready", "draining", "stalled", "stopping"]
FinishReason = Literal["stop", "length", "abort"]  # only a gateway makes the last
# Why a job failed. busy: a queue is full. invalid: the request is at fault, so do not retry.
# lost: retry on another worker. recalled: a `Recall` ended it.
# Only a job that names its `weights` gets the other three. held: the worker is closed or has other
# weights. kept, aborted: a pause ended it, and the request is to go on later, or not at all.
ErrorKind = Literal["busy", "invalid", "lost", "recalled", "held", "kept", "aborted"]
# What a sequence spends time on: waiting for blocks to receive into, waiting in the queue, being
# computed, and waiting for KV.
Stage = Literal["blocks", "queue", "compute", "transfer"]
ChoiceIndex = Annotated[int, Meta(ge=0, lt=MAX_CHOICES)]


class Generate(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="Generate"):
    """A job that generates tokens after `prompt + output`, for each of `choices`."""

    job: int  # random, and new for every attempt
    prompt: Annotated[list[TokenId], Meta(min_length=1)]
    params: SamplingParams
    output: list[TokenId] = []
    choices: Annotated[tuple[ChoiceIndex, ...], Meta(min_length=1, max_length=MAX_CHOICES)] = (0,)
    # The control address of a worker that should compute these tokens' KV and the next token.
    source: str | None = None
    # Set by a decode worker on the job that it sends to its source. The source then samples one
    # token for each choice, and sends the KV here as it is computed.
    destination: Destination | None = None
    # The control address of a worker to ask for a cached prefix, before computing the rest.
    prefix_from: str | None = None
    # Only a gateway of 0.1.0 sets this. It sends the source an early copy of a job, whose own id is
    # here. A worker ends that copy at once, so as not to compute the prompt twice.
    head_start: int | None = None
    admitted: bool = False  # True if the request was accepted earlier, so a full queue takes it too
    # The job ends as "busy" if it is still queued this long after it arrived.
    max_queue_seconds: float | None = None
    max_gap_seconds: float | None = None  # between its tokens, which prompts beside it should keep
    checksum: bool = False  # True verifies the KV from `source` with checksums
    media: tuple[MediaItem, ...] = ()  # in order; only for a worker that lists their modalities
    # The names of the gateway's links to this worker and to `source`, for a `Wanted` to go to.
    suppliers: tuple[bytes, ...] = ()
    has_encoders: bool = False  # True if an encode worker may answer that with an item's rows
    weights: str = ""  # the identity that the gateway will name in the answer
    continues: bool = False  # True if its request has begun with those weights, and needs them

    @property
    def hands_over(self) -> bool:
        """True if this job only computes the prompt, for a worker that will decode it."""
        return self.destination is not None


class Lend(Struct, frozen=True, tag="Lend"):
    """A job that sends the KV of the longest prefix of `tokens` that is cached or in use here.

    It computes nothing, so it never queues. If a shorter prefix would need other blocks than the
    receiver expects, as with a sliding window, it sends nothing and only reports the length.
    """

    job: int
    tokens: list[TokenId]
    destination: Destination
    scope: str = ""  # see `SamplingParams.scope`
    media: tuple[MediaItem, ...] = ()


class Wanted(Struct, frozen=True, tag="Wanted"):
    """A worker asks a gateway for an item's inputs from `offset` on, or else for its rows."""

    hash: bytes
    offset: Annotated[int, Meta(ge=0)] = 0
    # Both are set if the worker's ranks expect the rows, from an encode worker.
    transfer: int = 0
    destination: Destination | None = None


class Provide(Struct, frozen=True, tag="Provide"):
    """Answers `Wanted` with a piece of an item's encoded `TowerInputs`."""

    hash: bytes
    offset: int
    data: bytes
    is_last: bool


class Encode(Struct, frozen=True, tag="Encode"):
    """A job for an encode worker: to send an item's rows, and to compute them if it must."""

    job: int
    item: MediaItem
    transfer: int
    destination: Destination
    supplier: bytes  # the name of the gateway's link to this worker


AdminCommand = Literal[
    "reset-prefix-cache", "start-profile", "stop-profile", "load-adapter", "unload-adapter"
]


class AdminJob(Struct, frozen=True, tag="Operate"):
    """An operator's command. It has no outputs, and its `Ended` has the result or the error."""

    job: int
    command: AdminCommand = field(name="chore")
    adapter: Adapter | None = None


class Cancel(Struct, frozen=True, tag="Cancel"):
    job: int
    choice: int | None = None  # None cancels the whole job


class Recall(Struct, frozen=True, tag="Recall"):
    """Ends a job if its source has not been asked for anything yet. Otherwise it is ignored."""

    job: int


class Ping(Struct, frozen=True, tag="Ping"):
    """Renews the lease on `jobs`. The client's other jobs are cancelled."""

    jobs: list[int]


class Drain(Struct, frozen=True, tag="Drain"):
    """Tells a worker to report "draining", and to exit once idle or after --drain-timeout."""

    worker: str  # its id; any other, such as a successor on its port, ignores this


class SetRole(Struct, frozen=True, tag="SetRole"):
    role: Role
    worker: str


class Mark(Struct, frozen=True, tag="Mark"):
    """Asks that a conversation outlast other cached prompts. Only for a worker that takes marks."""

    hashes: bytes  # the chain hashes of a prompt and its reply, joined
    prompt_length: Annotated[int, Meta(ge=0)]
    cached_tokens: Annotated[int, Meta(ge=0)]
    owner: Annotated[str, Meta(max_length=200)]  # whose share it counts against: an API key's
    seconds: Annotated[float, Meta(gt=0, le=86400)]


class Output(Struct, array_like=True, omit_defaults=True):
    """One or more new tokens of one choice. A stop token is included."""

    job: int
    choice: int
    position: int  # how many output tokens came before these
    tokens: list[int]
    finish: FinishReason | None = None
    logprobs: list[Logprob] | None = None  # one for each of `tokens`
    # These two come with the first output of a job's first choice.
    cached_tokens: int | None = None  # prompt tokens that came from a prefix cache
    prompt_logprobs: list[Logprob] | None = None  # for prompt[1:]
    # Seconds spent in each stage since this choice's last output. The client sums them.
    stages: dict[Stage, float] | None = None
    embedding: bytes | None = None  # little-endian float32 vectors, before any activation
    # For each of `tokens`, the experts of the token before it: the bytes of `[layers, top_k]`.
    experts: list[bytes] | None = None
    # Those of earlier tokens, as a `.npy` file. It comes at position 0 of a job's first choice.
    prompt_experts: bytes | None = None


class Ended(Struct, frozen=True, array_like=True):
    """A job's last message. With no error, every choice has finished and all KV has been sent."""

    job: int
    error: ErrorKind | None = None
    message: str = ""
    sent_tokens: int = 0  # for a `Lend`: the length of the prefix that the worker has
    intact: bool | None = None  # True if the checksums matched; None if none were compared


class Report(Struct, tag="Report"):
    """The outputs and endings that a worker has for one client."""

    outputs: list[Output] = []
    ended: list[Ended] = []


class KvRoute(Struct, frozen=True):
    """The result of the latest send of KV to one worker."""

    way: str  # the connector, or empty if none reached it
    error: str | None
    bytes_per_s: float


class Rates(Struct, frozen=True):
    """How long a worker's steps take, as lately measured there, and how much they can hold."""

    # In seconds. The first three are 0 until it has decoded, and the next until it has prefilled.
    decode_step: float = 0  # of any step without prompts
    decode_sequence: float = 0  # more, for each sequence in it
    decode_key: float = 0  # more, for each token of a decoding sequence's context
    prompt_step: float = 0  # of any step with prompts
    prompt_token: float = 0  # more, for each token in it
    prompt_pair: float = 0  # more, for each earlier token of each prompt token

    step_tokens: int = 0
    tokens_beside_decodes: int = 0
    rows: int = 0
    pool_tokens: int = 0

    # The seconds of its quickest step with 128 prompt tokens or more. 0 if it timed none at start.
    least_prompt_step: float = 0
    full_prompt_step: float = 0  # see `Budget`, also for the next
    attention_parity: int = 10**9

    def with_times(self, times: list[float]) -> "Rates":
        return structs.replace(self, **dict(zip(self.__struct_fields__, times, strict=False)))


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
    disk_rate: float = 0  # of the prompts that it reads from its disk tier
    disk_bytes: int = 0  # the size of that tier's folder
    kv_routes: dict[str, KvRoute] = {}  # to the latest receivers, by their first data socket
    rates: Rates | None = None  # None from an encoder, or a worker of 0.1.0

    prefill_tokens: int = 0
    # Prompt tokens that came from a prefix cache: the device, the host, the disk or another worker.
    device_hit_tokens: int = 0
    host_hit_tokens: int = 0
    disk_hit_tokens: int = 0
    borrowed_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    kv_bytes_received: int = 0
    disk_bytes_written: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    drafted_by_position: list[int] = []
    accepted_by_position: list[int] = []
    dropped_frames: int = 0
    dropped_log_lines: int = 0
    tower_runs: int = 0  # media items whose rows were computed here
    media_received: int = 0  # those whose rows came from an encode worker
    # Where replicas share experts: this one's tokens for each expert, summed over the layers.
    expert_tokens: list[int] = []


class AdapterUse(Struct, frozen=True):
    """The adapters that a worker's requests need, by digest."""

    slots: int  # how many adapters one step can have
    running: list[str]
    waiting: list[str]


class Status(Struct, frozen=True, tag="Status"):
    """The answer to a `Ping`."""

    worker: str
    state: State
    load: Load
    unknown_jobs: list[int] = []  # named in the ping, but not held here
    role: WorkerRole | None = None  # newer than what Redis lists
    rows: int | None = None  # how many sequences the worker can run at once
    queue: int = 0  # sequences that wait for a row, for blocks or for their turn
    adapters: list[str] | None = None  # digests of the loaded adapters; None without --enable-lora
    adapter_use: AdapterUse | None = None
    weights: WeightsStatus | None = None  # None if the worker takes no `WeightsJob`


ToWorker = (
    Generate
    | Lend
    | AdminJob
    | WeightsJob
    | Cancel
    | Recall
    | Ping
    | Drain
    | SetRole
    | Provide
    | Encode
    | Mark
)
FromWorker = Report | Status | Wanted
