"""`TextRequest`, to which every protocol's body is converted, and the deltas that answer it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from baton.proto.control import FinishReason
from baton.proto.sampling import (
    MAX_BANS,
    MAX_CHOICES,
    MAX_LOGIT_BIASES,
    MAX_LOGPROBS,
    MAX_PRIORITY,
    MAX_STOP_TOKEN_IDS,
    Logprob,
    Task,
    TokenId,
)
from baton.services.gateway.media_sources import LoadedItem

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MARK_SECONDS = 600.0  # how long a tool call or a `prompt_cache_key` marks a conversation

Json = dict[str, Any]
Positive = Annotated[int, Meta(ge=1)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
TokenBudget = Annotated[int, Meta(ge=-1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[_Stop], Meta(max_length=MAX_STOPS)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
Mass = Annotated[float, Meta(gt=0, le=1)]
# The minimum is only for the OpenAPI page: `PromptBuilder` refuses an empty prompt on any route.
PromptText = Annotated[str, Meta(extra_json_schema={"minLength": 1})]
_Position = Annotated[int, Meta(ge=0, lt=2**31)]
_Name = Annotated[str, Meta(min_length=1, max_length=200)]

NO_PARAMETERS: Json = {"type": "object", "properties": {}}


class BannedTokens(Struct):
    """Tokens that may not appear at output positions from `start` up to, not including, `end`."""

    token_ids: list[TokenId]
    start: _Position = 0
    end: _Position | None = None


class ProcessorCall(Struct, forbid_unknown_fields=True):
    qualname: _Name
    kwargs: Json = {}


class ModelDefaults(Struct, kw_only=True):
    """The sampling fields for which a checkpoint may have its own default."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Mass | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None


class ServingOptions(Struct, kw_only=True):
    """The fields that change how a request is scheduled and cached, but not its output."""

    priority: Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""


class Sampling(ModelDefaults, kw_only=True):
    """The sampling fields of a request. Converting to this type checks their ranges."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    seed: int | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[TokenId, _Bias], Meta(max_length=MAX_LOGIT_BIASES)] = {}
    stop: _Stop | Stops = []
    stop_token_ids: Annotated[tuple[TokenId, ...], Meta(max_length=MAX_STOP_TOKEN_IDS)] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None  # by default, added to a text but not to a chat
    # Keeps that many last tokens. -1 keeps as many as the context has room for.
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    typical_p: Mass = 1.0
    allowed_token_ids: Annotated[list[TokenId], Meta(min_length=1, max_length=2**19)] | None = None
    bad_words: Annotated[list[_Name], Meta(max_length=MAX_BANS // 2)] = []
    banned_tokens: Annotated[list[BannedTokens], Meta(max_length=MAX_BANS)] = []
    logits_processors: Annotated[list[_Name | ProcessorCall], Meta(max_length=16)] = []


class OutputConstraint(Struct):
    """What structured output must match: a JSON schema, a regex, a choice or a grammar."""

    field: str  # the request field that asked for it, for errors
    kind: Literal["json", "regex", "choice", "grammar"]
    source: Any
    whitespace: str | None = None  # a pattern for the space between JSON's tokens; "" allows none


class BeamSearchParams(Struct):
    width: int
    length_penalty: float


class Chat(Struct, kw_only=True):
    """A conversation and its tools, as a chat template takes them."""

    messages: list[Json]  # as templates expect them, which is nearly OpenAI's form
    tools: list[Json] = []  # each has a name, a description and parameters
    strict_tools: frozenset[str] = frozenset()  # the tools whose arguments must fit their schema
    # The tools that a message describes, so that the template does not list them.
    deferred_tools: frozenset[str] = frozenset()
    must_call: bool = False
    allowed_tools: frozenset[str] | None = None  # if set, the only tools that may be called
    parallel_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Json = {}  # for the template
    media: dict[str, LoadedItem] = {}  # by the slots that stand for them in the messages
    reasoning_effort: str | None = None
    thinking: bool | None = None  # by default, what `reasoning_effort` implies
    include_reasoning: bool = True
    thinking_budget: int | None = None  # the most tokens of reasoning; -1 is no limit either


class Infill(Struct):
    """The texts before and after what the model is to write."""

    prefix: str
    suffix: str


class MediaText(Struct):
    """A raw prompt, with an item between each two of its texts."""

    texts: list[str]
    media: list[LoadedItem]


PromptSource = str | list[int] | Chat | Infill | MediaText


class PoolingOptions(Struct, kw_only=True):
    """What a request for vectors or scores asks. The routes document the fields."""

    task: Task | None  # None is the checkpoint's own
    queries: list[str]  # for scores: one for each prompt, which is a document
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    prompt_name: str | None = None
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0
    instruction: str = ""
    chat_template_kwargs: Json = {}


class RolloutOptions(Struct):
    """What a trainer may ask of a completion or a chat. With it, --logprobs-mode applies too."""

    return_routed_experts: bool | None  # by default, if the workers keep them
    routed_experts_prompt_start: int


class TextRequest(Struct, kw_only=True):
    """A generation or pooling request, whichever protocol it came by."""

    model: str = ""  # a name of the model, or of an adapter
    model_field: str = "model"  # the name of that field, for errors
    prompts: list[PromptSource]
    prompt_field: str = "prompt"  # the name of that field, for errors
    sampling: Sampling
    serving: ServingOptions = field(default_factory=ServingOptions)
    cache_seconds: float = 0  # how long the client wants the conversation to stay cached
    constraint: OutputConstraint | None = None
    beams: BeamSearchParams | None = None
    # 0 only scores the prompts. None takes `default_max_tokens`, as far as the context has room.
    max_tokens: int | None = None
    default_max_tokens: int | None = None
    clips_max_tokens: bool = (
        False  # True if `max_tokens` may exceed the context, which then ends it
    )
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    echo: bool = False
    markdown_images: bool = False  # True if `![](URL)` in a raw prompt is a picture, as in TGI
    pooling: PoolingOptions | None = None
    rollout: RolloutOptions | None = None


class Delta(Struct):
    """New output of one choice. Prompt p has the choices from p * n to p * n + n - 1."""

    choice: int
    position: int  # how many tokens came before these
    text: str
    tokens: list[int]
    offsets: list[int]  # where each token starts in the choice's text
    logprobs: list[Logprob]  # one for each token, if they were asked for
    finish: FinishReason | None = None
    stop_string: str | None = None  # the stop string that ended the choice
    experts: list[bytes] | None = None  # see `Output.experts`


def join_deltas(deltas: list[Delta]) -> Delta:
    """Joins consecutive deltas of one choice into one."""
    return Delta(
        deltas[0].choice,
        deltas[0].position,
        "".join(delta.text for delta in deltas),
        [token for delta in deltas for token in delta.tokens],
        [offset for delta in deltas for offset in delta.offsets],
        [logprob for delta in deltas for logprob in delta.logprobs],
        deltas[-1].finish,
        deltas[-1].stop_string,
        deltas[0].experts and [row for delta in deltas for row in delta.experts or ()],
    )
