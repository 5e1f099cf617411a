"""The response and the stream events of /v1/responses."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from baton.services.gateway.api.messages import ToolMode
from baton.services.gateway.api.openai.responses.request import ToolChoice
from baton.services.gateway.api.openai.responses.tools import Tool
from baton.services.gateway.http.errors import ErrorInfo
from baton.services.gateway.request import Json

Status = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[Json] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class MessageItem(Struct, tag="message"):
    id: str
    status: Status
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Struct, tag="reasoning"):
    id: str
    status: Status
    content: list[ReasoningText]
    summary: list[Json] = []


class FunctionCallItem(Struct, tag="function_call"):
    id: str
    status: Status
    call_id: str
    name: str
    arguments: str
    namespace: str | UnsetType = UNSET


class CustomToolCallItem(Struct, tag="custom_tool_call"):
    id: str
    status: Status
    call_id: str
    name: str
    input: str
    namespace: str | UnsetType = UNSET


class ToolSearchCallItem(Struct, tag="tool_search_call"):
    id: str
    status: Status
    call_id: str
    arguments: Json
    execution: Literal["client"] = "client"


OutputItem = (
    MessageItem | ReasoningItem | FunctionCallItem | CustomToolCallItem | ToolSearchCallItem
)


def item_id(response_id: str, index: int) -> str:
    """The id of an output item, from which `response_of_item` finds the stored response."""
    return f"item_{response_id.removeprefix('resp_')}_{index}"


def response_of_item(item_id: str) -> str:
    return "resp_" + item_id.removeprefix("item_").partition("_")[0]


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class Usage(Struct):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ModelResponse(Struct, kw_only=True):
    """A response. While it is in progress, it has no `incomplete_details` and no `usage`."""

    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    temperature: float
    top_p: float
    tools: list[Tool]
    tool_choice: ToolMode | ToolChoice
    previous_response_id: str | None
    store: bool
    error: None = None
    status: Status = "in_progress"
    incomplete_details: IncompleteDetails | UnsetType | None = UNSET
    output: list[OutputItem] = []
    usage: Usage | UnsetType = UNSET


class Event(Struct):
    type: str
    sequence_number: int


class ResponseEvent(Event):
    type: Literal[
        "response.created", "response.in_progress", "response.completed", "response.incomplete"
    ]
    response: ModelResponse


class ItemEvent(Event):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: OutputItem


class WithinItem(Event):
    item_id: str
    output_index: int


class PartEvent(WithinItem):
    type: Literal["response.content_part.added", "response.content_part.done"]
    part: OutputText | ReasoningText
    content_index: int = 0


class TextDelta(WithinItem):
    type: Literal["response.output_text.delta"]
    delta: str
    content_index: int = 0
    logprobs: list[Json] = []


class TextDone(WithinItem):
    type: Literal["response.output_text.done"]
    text: str
    content_index: int = 0
    logprobs: list[Json] = []


class ReasoningDelta(WithinItem):
    type: Literal["response.reasoning_text.delta"]
    delta: str
    content_index: int = 0


class ReasoningDone(WithinItem):
    type: Literal["response.reasoning_text.done"]
    text: str
    content_index: int = 0


class ArgumentsDelta(WithinItem):
    type: Literal["response.function_call_arguments.delta"]
    delta: str


class ArgumentsDone(WithinItem):
    type: Literal["response.function_call_arguments.done"]
    arguments: str


class InputDelta(WithinItem):
    type: Literal["response.custom_tool_call_input.delta"]
    delta: str


class InputDone(WithinItem):
    type: Literal["response.custom_tool_call_input.done"]
    input: str


class ErrorEvent(Event):
    type: Literal["error"]
    message: str
    param: str | None
    code: str | None
    error: ErrorInfo  # the same again: this field is what makes the openai client raise


RESPONSE_EVENTS = (
    *(ResponseEvent, ItemEvent, PartEvent, TextDelta, TextDone),
    *(ReasoningDelta, ReasoningDone, ArgumentsDelta, ArgumentsDone, InputDelta, InputDone),
    ErrorEvent,
)
