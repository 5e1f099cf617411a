"""The data of streams' events as the OpenAPI page shows it, in the manner of `schemas`."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from baton.services.gateway.api import schemas
from baton.services.gateway.request import Json

DONE = "[DONE]"


class Counts(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int] | UnsetType = UNSET


class Chunk(Struct, kw_only=True):
    id: str
    created: int
    model: str
    system_fingerprint: str | None
    usage: Counts | UnsetType | None = UNSET
    trace: schemas.Trace | UnsetType = UNSET


class CompletionPiece(schemas.PromptFacts, kw_only=True):
    index: int
    text: str
    logprobs: schemas.CompletionLogprobs | None
    finish_reason: Literal["stop", "length"] | None
    token_ids: list[int] | UnsetType = UNSET


class CompletionChunk(Chunk, kw_only=True):
    object: Literal["text_completion"]
    choices: list[CompletionPiece]


class CallDelta(Struct):
    """Only a call's first has the id, the type and the name."""

    index: int
    function: dict[Literal["name", "arguments"], str]
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET


class ChatDelta(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[CallDelta] | UnsetType = UNSET


class ChatPiece(Struct):
    index: int
    delta: ChatDelta
    logprobs: dict[Literal["content"], list[schemas.ChosenToken]] | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    token_ids: list[int] | UnsetType = UNSET


class ChatChunk(Chunk, kw_only=True):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatPiece]
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: list[dict[str, schemas.RankedToken] | None] | UnsetType = UNSET


class ResponseBegan(Struct):
    type: Literal["response.created", "response.in_progress"]
    sequence_number: int
    response: Json


class ResponseEnded(Struct):
    type: Literal["response.completed", "response.incomplete"]
    sequence_number: int
    response: schemas.ModelResponse


class ItemEvent(Struct):
    type: Literal["response.output_item.added", "response.output_item.done"]
    sequence_number: int
    output_index: int
    item: schemas.OutputItem


class InItem(Struct, kw_only=True):
    sequence_number: int
    item_id: str
    output_index: int
    content_index: int | UnsetType = UNSET


class PartEvent(InItem):
    type: Literal["response.content_part.added", "response.content_part.done"]
    part: Json


class ItemGrew(InItem):
    type: Literal[
        "response.output_text.delta",
        "response.reasoning_text.delta",
        "response.function_call_arguments.delta",
    ]
    delta: str


class TextDone(InItem):
    type: Literal["response.output_text.done", "response.reasoning_text.done"]
    text: str


class ArgumentsDone(InItem):
    type: Literal["response.function_call_arguments.done"]
    arguments: str


class MessageStart(Struct):
    type: Literal["message_start"]
    message: Json


class BlockStart(Struct):
    type: Literal["content_block_start"]
    index: int
    content_block: schemas.MessageBlock


class BlockGain(Struct):
    type: Literal["text_delta", "thinking_delta", "input_json_delta"]
    text: str | UnsetType = UNSET
    thinking: str | UnsetType = UNSET
    partial_json: str | UnsetType = UNSET


class BlockDelta(Struct):
    type: Literal["content_block_delta"]
    index: int
    delta: BlockGain


class BlockStop(Struct):
    type: Literal["content_block_stop"]
    index: int


class MessageDelta(Struct):
    type: Literal["message_delta"]
    delta: dict[Literal["stop_reason", "stop_sequence"], str | None]
    usage: dict[str, int]


class MessageStop(Struct):
    type: Literal["message_stop"]


class StreamDetails(Struct):
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    input_length: int
    seed: int | None


class TgiEvent(Struct):
    """Only the last has the text and the details."""

    index: int
    token: schemas.TgiToken
    generated_text: str | None
    details: StreamDetails | None
    top_tokens: list[schemas.TgiToken] | UnsetType = UNSET


# What each protocol's events hold, beside an error. A string stands for itself.
Kinds = tuple[type | str, ...]
COMPLETION: Kinds = (CompletionChunk, DONE)
CHAT: Kinds = (ChatChunk, DONE)
RESPONSE: Kinds = (
    *(ResponseBegan, ItemEvent, PartEvent, ItemGrew),
    *(TextDone, ArgumentsDone, ResponseEnded),
)
MESSAGE: Kinds = (MessageStart, BlockStart, BlockDelta, BlockStop, MessageDelta, MessageStop)
TGI: Kinds = (TgiEvent,)
