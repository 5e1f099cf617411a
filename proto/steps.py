"""What the scheduler asks of the ranks that run a model, and what it gets back.

A "row" is a running sequence's fixed place in the tables on the device. A "sample" is one position
of a step at which a token is drawn.
"""

from typing import Any, NamedTuple

from msgspec import Struct, field

from baton.proto.adapters import Install
from baton.proto.media import MediaItem, SpanMedia
from baton.proto.sampling import Logprob, LogprobsMode, Pooling, Processor, SamplingParams


class NewRow(Struct, array_like=True):
    """Initialises a row on the device for a sequence that starts running."""

    row: int
    length: int
    tokens: list[int]  # the sequence's last tokens, as many as the device will read
    prompt_length: int
    limit: int
    stop_ids: tuple[int, ...]
    params: SamplingParams
    media: tuple[MediaItem, ...] = ()


class Patch(Struct, array_like=True):
    """Overwrites consecutive entries of one of a row's block tables, or of its tokens."""

    row: int
    start: int
    values: list[int]
    group: int = 0  # the cache group


class RowState(NamedTuple):
    """What precedes a row's entries in the recurrent group's table, as numbers or as vectors."""

    block: Any  # of the running state
    recorded_from: Any = 0  # the position of its last step's first tentative token; 0 if none
    record_slot: Any = 0  # that token's


class BlockCopy(NamedTuple):
    """Copies one block of a cache group to another on the device."""

    group: int
    source: int
    target: int


class Move(NamedTuple):
    """Copies one block of a cache group between the device and host memory."""

    to_host: bool
    group: int
    source: int
    target: int


class Span(Struct, array_like=True, gc=False):
    """Consecutive tokens of one row that a step feeds to the model."""

    row: int
    offset: int  # of the first token, from the row's length on the device
    count: int
    context: int  # an upper bound on the last token's position + 1
    # The choices that sample a token after this span. The first one's token extends the row. Empty
    # for a chunk that does not end the prompt.
    choices: tuple[int, ...] = ()
    is_prompt: bool = False
    drafts: int = 0  # how many of the tokens are drafts; each adds a sample
    draft_lag: int = 1  # the row's last tokens that a proposer must read before it drafts
    steered: bool = False  # True if sampling waits for a `Steering`, as with a grammar
    logprobs: int | None = None
    scored: list[int] = field(default_factory=list)  # next prompt tokens, for their logprobs
    scored_top: int = 0
    embeds: bool = False  # True if the span ends a prompt whose embedding is wanted
    pools: bool = False  # True if that embedding pools the final states of all tokens
    adapter: int = 0  # the adapter's slot, or 0 for none
    draft_reads: int = 0  # how many of the `draft_lag` tokens are read after the target has run
    may_repeat: bool = False  # True if it may sit the step out, so that its token is fed again
    media: SpanMedia | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"
    routed_tokens: int = 0  # how many of the row's tokens, up to the span's end, report experts
    shared: int = 0  # how many first tokens lie in the same blocks as those of the span before

    @property
    def needs_all_states(self) -> bool:
        """True if the step must return every token's final state, which no CUDA graph does."""
        return self.pools or bool(self.scored)

    @property
    def tentative(self) -> int:
        """The number of its last tokens that the sequence may not keep."""
        return self.drafts + self.may_repeat

    @property
    def samples(self) -> int:
        return len(self.choices) + self.drafts


class GraphSizes(NamedTuple):
    """The tokens of the least CUDA graph of each kind that holds a step. 0 if none does."""

    without_prompts: int = 0
    with_prompts: int = 0


class StepPlan(Struct, tag=True):
    """One step: the spans to run, and the changes to make on the device first."""

    spans: list[Span] = []  # empty repeats the previous step's spans
    rows: list[NewRow] = []
    blocks: list[Patch] = []
    newest: list[Patch] = []  # rows' last tokens, for the stages of a pipeline that do not sample
    drafts: list[Patch] = []  # the device ignores drafts for positions that it has passed
    copies: list[BlockCopy] = []
    installs: list[Install] = []
    graphs: GraphSizes | None = None  # set for replicas in lockstep: what holds all their steps


class PackedStep(Struct, tag=True):
    """One step of an encoder: whole inputs, end to end."""

    tokens: bytes  # int32
    parts: list[Pooling]  # each has the `lengths` of some inputs of one job


class Processing(Struct, array_like=True):
    """What the logits processors and typical-p sampling need for one sample."""

    sample: int
    prompt: list[int]
    output: list[int]
    processors: tuple[Processor, ...]
    typical_p: float
    temperature: float


class Steering(Struct, tag=True):
    """The host's masks and processors for a step with steered spans. The step then samples."""

    masked: list[int] = []  # the samples that have a mask of allowed tokens
    masks: bytes = b""  # those masks, one after another
    processing: list[Processing] = []
    failures: dict[int, str] = {}  # samples that cannot be drawn, and why
    sitting_out: list[int] = []  # first samples of spans whose mask is late, so they add no token


class Moves(Struct, tag=True):
    """Copies of blocks between the device and host memory, in order."""

    copies: list[Move]


class RoutedExperts(Struct):
    """What one span has for `Output.experts` and `Output.prompt_experts`."""

    sampled: list[bytes]  # for its last token, or for a decode and each of its drafts
    prompt: bytes | None = None


class StepResult(Struct):
    """A step's outcome. `tokens`, `counts` and `logprobs` are indexed by sample, in span order."""

    tokens: list[int]
    counts: list[int]  # at a span's first sample: how many tokens its row gained
    seconds: float  # on the device
    logprobs: dict[int, Logprob] = {}
    prompt_logprobs: dict[int, list[Logprob]] = {}  # by span
    embeddings: dict[int, bytes] = {}  # by sample
    experts: dict[int, RoutedExperts] = {}  # by span
    failures: dict[int, str] = {}
