"""The answers as the OpenAPI page shows them.

Answers are built as plain dictionaries, which is quicker. Tests hold them to these. A field with a
default is there only if it was asked for, or has something to say.
"""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from baton.proto.control import Load, Role
from baton.services.gateway.request import Json


class Status(Struct):
    status: str


class Version(Struct):
    version: str


class Worker(Load, kw_only=True):
    id: str
    role: Role
    state: str
    tp: int
    pp: int
    pid: int
    version: str
    fingerprint: str
    weights: str


class Workers(Struct):
    workers: list[Worker]


class Trace(Struct):
    id: str
    workers: list[str]
    worker: str | None
    source: str | None
    lender: str | None
    reason: str | None
    failovers: int
    migrations: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    seconds: dict[str, float]


class Record(Struct):
    """With the fields of a trace, if the request passed its checks."""

    version: int
    route: str
    status: int
    ended: float
    seconds: dict[str, float]
    client_id: str | UnsetType = UNSET
    trace_id: str | UnsetType = UNSET


class Requests(Struct):
    requests: list[Record]


class Model(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None  # of an adapter, the model
    max_model_len: int | None


class Models(Struct):
    object: Literal["list"]
    data: list[Model]


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]


class RankedToken(Struct):
    logprob: float
    rank: int | None
    decoded_token: str


class PromptFacts(Struct, kw_only=True):
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: list[dict[str, RankedToken] | None] | UnsetType = UNSET


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(PromptFacts, kw_only=True):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"]
    token_ids: list[int] | UnsetType = UNSET


class Answer(Struct, kw_only=True):
    id: str
    created: int
    model: str
    system_fingerprint: str | None
    usage: Usage
    trace: Trace | UnsetType = UNSET


class Completion(Answer, kw_only=True):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class ScoredToken(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(ScoredToken):
    top_logprobs: list[ScoredToken]


class ToolCall(Struct):
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class ChatMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    message: ChatMessage
    logprobs: dict[Literal["content"], list[ChosenToken]] | None
    finish_reason: Literal["stop", "length", "tool_calls"]
    token_ids: list[int] | UnsetType = UNSET


class ChatCompletion(Answer, kw_only=True):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: list[dict[str, RankedToken] | None] | UnsetType = UNSET


class Embedding(Struct):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(Struct):
    id: str
    object: Literal["list"]
    created: int
    model: str
    system_fingerprint: str | None
    data: list[Embedding]
    usage: dict[str, int | dict[str, int]]


class OutputItem(Struct):
    id: str
    type: Literal["message", "reasoning", "function_call"]
    status: Literal["in_progress", "completed", "incomplete"]
    content: list[Json] | UnsetType = UNSET
    call_id: str | UnsetType = UNSET
    name: str | UnsetType = UNSET
    arguments: str | UnsetType = UNSET


class ModelResponse(Struct):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[Literal["reason"], str] | None
    output: list[OutputItem]
    usage: dict[str, int | dict[str, int]]


class MessageBlock(Struct):
    type: Literal["text", "thinking", "tool_use"]
    text: str | UnsetType = UNSET
    thinking: str | UnsetType = UNSET
    id: str | UnsetType = UNSET
    name: str | UnsetType = UNSET
    input: Json | UnsetType = UNSET


class Message(Struct):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[MessageBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: dict[str, int]


class TokenCount(Struct):
    input_tokens: int


class TgiToken(Struct):
    id: int
    text: str
    logprob: float | None
    special: bool | UnsetType = UNSET


class Details(Struct):
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    seed: int | None
    prefill: list[TgiToken]
    tokens: list[TgiToken]
    top_tokens: list[list[TgiToken]] | UnsetType = UNSET


class Generated(Struct):
    generated_text: str
    details: Details | UnsetType = UNSET


class Info(Struct):
    model_id: str
    model_pipeline_tag: str
    max_input_tokens: int
    max_total_tokens: int
    max_best_of: int
    max_stop_sequences: int
    max_client_batch_size: int
    router: str
    version: str


class Span(Struct):
    id: int
    text: str
    start: int
    stop: int


class Tokenized(Struct):
    count: int
    max_model_len: int | None
    tokens: list[int]
    token_strs: list[str] | None


class TokenizedChat(Struct):
    tokenize_response: list[Span]
    templated_text: str


class Profile(Struct):
    trace: str  # a path on the worker's host


class Detokenized(Struct):
    prompt: str


class TokenizerInfo(Struct):
    tokenizer_class: str
    eos_token: str | None
    chat_template: str | None


class Failure(Struct):
    """In TGI's form `error` is the message. In the others it has `message` and `type`."""

    error: str | dict[str, str | None]
