"""How a request's tokens are chosen, and the limits on that."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.proto.hashing import tagged_digest

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_TOKEN_IDS = 64
MAX_LOGIT_BIASES = 1024
MAX_PRIORITY = 100
MAX_GRAMMAR_CHARACTERS = 2**18
MAX_BANS = 1024

Task = Literal["generate", "embed", "classify", "token_embed", "token_classify"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
_TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Ban(Struct, frozen=True, array_like=True):
    """Forbids the last of `tokens` right after the others, at output positions `start` to `end`."""

    tokens: Annotated[tuple[TokenId, ...], Meta(min_length=1, max_length=64)]
    start: Annotated[int, Meta(ge=0)] = 0
    end: Annotated[int, Meta(ge=0)] | None = None


class Processor(Struct, frozen=True, array_like=True):
    """A logits processor that the operator has installed, and its arguments as a JSON object."""

    name: Annotated[str, Meta(max_length=200)]
    arguments: Annotated[str, Meta(max_length=2**16)] = "{}"


class ThinkingBudget(Struct, frozen=True, kw_only=True):
    """A limit on reasoning: a thought that is still open at `position` is ended with `closing`."""

    position: Annotated[int, Meta(ge=0, lt=2**31)]
    # The texts that open and close a thought.
    start: Annotated[str, Meta(min_length=1, max_length=200)]
    end: Annotated[str, Meta(min_length=1, max_length=200)]
    closing: Annotated[tuple[TokenId, ...], Meta(min_length=1, max_length=200)]
    is_open: bool  # True if the prompt has opened the thought
    may_recur: bool  # False if only the start of the output can be a thought


class Adapter(Struct, frozen=True, array_like=True):
    """A LoRA adapter, with all that a worker needs to find and verify it."""

    source: Annotated[str, Meta(max_length=4096)]  # a hub id or a folder
    commit: Annotated[str, Meta(max_length=200)] | None  # None for a folder
    digest: Annotated[str, Meta(min_length=1, max_length=200)]  # of its config and weights


class Pooling(Struct, frozen=True, omit_defaults=True):
    """What to make of a prompt's final hidden states."""

    task: Task = "embed"
    skipped: Annotated[int, Meta(ge=0)] = 0  # the first tokens of an input, which are not pooled
    # Only for a worker that packs inputs: the prompt is several, of these lengths, end to end.
    lengths: tuple[Annotated[int, Meta(ge=1)], ...] = ()
    # If those are pairs, how many tokens of each have the type of its first text.
    first_texts: tuple[TokenId, ...] = ()


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request's parameters. With its tokens so far, they are all a worker needs to continue."""

    # Both count every output token of a choice, whichever worker made it.
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)]
    min_tokens: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    # A signed 64-bit number: take a larger client seed modulo 2**64.
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_k: Annotated[int, Meta(ge=0, lt=2**31)] = 0  # 0 keeps every token
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Annotated[
        dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=MAX_LOGIT_BIASES)
    ] = {}
    stop_token_ids: Annotated[tuple[TokenId, ...], Meta(max_length=MAX_STOP_TOKEN_IDS)] = ()
    ignore_eos: bool = False
    # None asks for nothing; N for the token's own log-probability and the N likeliest tokens.
    logprobs: _TopCount | None = None
    prompt_logprobs: _TopCount | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"  # a prompt's are never processed
    # Asks for the experts that the tokens from this position of the prompt on were routed to.
    routed_experts_from: Annotated[int, Meta(ge=0, lt=2**31)] | None = None

    # Lower goes first.
    priority: Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    # The same for all jobs of one request, so that the scheduler gives them one fair share of the
    # batch between them. 0 for a request's only job.
    request_id: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    # Only requests with the same salt share cached prefixes.
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    # Whose share of the cache the request's marks count against: a digest of its API key.
    owner: Annotated[str, Meta(max_length=200)] = ""
    adapter: Adapter | None = None
    # True asks for the vectors that `pooling` describes. They come with the first output.
    embed: bool = False
    pooling: Pooling = Pooling()

    # These need the host to see each token before the next is drawn.
    grammar: Annotated[str, Meta(max_length=MAX_GRAMMAR_CHARACTERS)] | None = None  # llguidance's
    allowed_token_ids: Annotated[tuple[TokenId, ...], Meta(min_length=1)] | None = None
    bans: Annotated[tuple[Ban, ...], Meta(max_length=MAX_BANS)] = ()
    thinking_budget: ThinkingBudget | None = None
    typical_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    processors: Annotated[tuple[Processor, ...], Meta(max_length=16)] = ()

    @property
    def task(self) -> Task:
        return self.pooling.task if self.embed else "generate"

    @property
    def features(self) -> frozenset[str]:
        """What a worker must list in `WorkerInfo.features`, or it would ignore a field."""
        needs = {
            "logprobs-mode": self.logprobs_mode != "raw_logprobs",
            "routed-experts": self.routed_experts_from is not None,
        }
        return frozenset(filter(needs.get, needs))

    @property
    def scope(self) -> str:
        """A digest of the cache salt and the adapter, or empty if there is neither.

        Only requests with the same scope share cached prefixes.
        """
        if not (self.cache_salt or self.adapter):
            return ""
        adapter = self.adapter.digest if self.adapter else ""
        return tagged_digest(salt=self.cache_salt, adapter=adapter).hex()


def missing_feature(feature: str) -> str:
    """Tells a client why no worker has one of `SamplingParams.features`."""
    if feature == "routed-experts":
        return "routed experts need workers that run with --enable-return-routed-experts"
    return f"the workers are too old for --{feature}"


def missing_task(task: str, tasks: Iterable[str], refusals: Mapping[str, str]) -> str:
    """Tells a client that `task` is not among the model's, and why if `refusals` has that."""
    why = f": {refusals[task]}" if task in refusals else ""
    return f"this model cannot {task}{why}. It can: {', '.join(tasks)}"


class Logprob(Struct, frozen=True, array_like=True):
    """Finite log-probabilities at one position, or the logits that `logprobs_mode` names."""

    value: float
    top_ids: list[int]  # likeliest first
    top_values: list[float]
