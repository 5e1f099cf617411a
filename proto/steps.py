"""What the scheduler asks of the ranks that run a model, and what it gets back."""

from typing import NamedTuple

from msgspec import Struct, field

from baton.proto.adapters import Install
from baton.proto.sampling import Logprob, Processor, SamplingParams


class NewRow(Struct, array_like=True):
    """A sequence takes over a row of the state on the device."""

    row: int
    length: int
    tokens: list[int]  # the last ones, as many as the device will read
    prompt_length: int
    limit: int
    stop_ids: tuple[int, ...]
    params: SamplingParams


class Patch(Struct, array_like=True):
    """Consecutive entries of one of a row's block tables, or of its tokens."""

    row: int
    start: int
    values: list[int]
    group: int = 0  # of the cache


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
    # Who draws the next token. The first of them extends the row; none does inside a prompt.
    choices: tuple[int, ...] = ()
    is_prompt: bool = False
    drafts: int = 0  # how many of the tokens are drafts, each of which is sampled after too
    draft_lag: int = 1  # the row's last tokens that a proposer must read before it drafts
    steered: bool = False  # the host must see all earlier tokens before these are sampled
    logprobs: int | None = None
    scored: list[int] = field(default_factory=list)  # next prompt tokens, for their logprobs
    scored_top: int = 0
    embeds: bool = False  # it ends a prompt whose embedding is wanted
    pools: bool = False  # the final states of all its tokens go into that embedding
    adapter: int = 0  # its slot, 0 for none
    draft_reads: int = 0  # how many of the `draft_lag` tokens it reads after the target has run

    @property
    def needs_all_states(self) -> bool:
        """True if the step must return every token's final state, which no CUDA graph does."""
        return self.pools or bool(self.scored)

    @property
    def samples(self) -> int:
        return len(self.choices) + self.drafts


class StepPlan(Struct, tag=True):
    spans: list[Span] = []  # none: those of the last step again
    rows: list[NewRow] = []
    blocks: list[Patch] = []
    newest: list[Patch] = []  # rows' last tokens, for the stages of a pipeline that do not sample
    drafts: list[Patch] = []  # the device ignores those that its tokens have overtaken
    copies: list[BlockCopy] = []
    installs: list[Install] = []


class Processing(Struct, array_like=True):
    sample: int
    prompt: list[int]
    output: list[int]
    processors: tuple[Processor, ...]
    typical_p: float
    temperature: float


class Steering(Struct, tag=True):
    """Follows the plan of a step that has steered spans, and lets it sample."""

    masked: list[int] = []  # samples
    masks: bytes = b""  # one for each of those
    processing: list[Processing] = []
    failures: dict[int, str] = {}  # samples that cannot be drawn, and why
    sitting_out: list[int] = []  # first samples of spans that add no token, for lack of a mask


class Moves(Struct, tag=True):
    """Copies of blocks between the device and host memory, in order."""

    copies: list[Move]


class StepResult(Struct):
    """`tokens`, `counts` and `logprobs` go by sample, in the order of the spans."""

    tokens: list[int]
    counts: list[int]  # at a span's first sample: how many tokens its row gained
    seconds: float  # on the device
    logprobs: dict[int, Logprob] = {}
    prompt_logprobs: dict[int, list[Logprob]] = {}  # by span
    embeddings: dict[int, bytes] = {}  # by sample
    failures: dict[int, str] = {}
