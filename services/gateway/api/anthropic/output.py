"""The responses, stream events and errors of the Messages API."""

import contextlib
from typing import Literal

from msgspec import Struct
from pydantic_core import from_json

from baton.services.gateway.api.block_events import BlockFormatter, Events, encode_events
from baton.services.gateway.errors import ApiError, ContextLengthError
from baton.services.gateway.reply.blocks import Block
from baton.services.gateway.reply.calls.literals import parse_arguments
from baton.services.gateway.request import Json

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}

StopReason = Literal[
    "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
]


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str = ""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


OutputBlock = TextBlock | ThinkingBlock | ToolUseBlock


class Usage(Struct, kw_only=True):
    input_tokens: int  # without the cached ones
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0
    output_tokens: int


class Message(Struct, kw_only=True):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[OutputBlock]
    stop_reason: StopReason | None  # None only in `message_start`
    stop_sequence: str | None
    usage: Usage


class TokenCount(Struct):
    input_tokens: int


class TextDelta(Struct, tag="text_delta"):
    text: str


class ThinkingDelta(Struct, tag="thinking_delta"):
    thinking: str


class InputJsonDelta(Struct, tag="input_json_delta"):
    partial_json: str


class Stop(Struct):
    stop_reason: StopReason | None
    stop_sequence: str | None


class MessageStart(Struct, kw_only=True):
    type: Literal["message_start"] = "message_start"
    message: Message


class BlockStart(Struct, kw_only=True):
    type: Literal["content_block_start"] = "content_block_start"
    index: int
    content_block: OutputBlock


class BlockDelta(Struct, kw_only=True):
    type: Literal["content_block_delta"] = "content_block_delta"
    index: int
    delta: TextDelta | ThinkingDelta | InputJsonDelta


class BlockStop(Struct, kw_only=True):
    type: Literal["content_block_stop"] = "content_block_stop"
    index: int


class MessageDelta(Struct, kw_only=True):
    type: Literal["message_delta"] = "message_delta"
    delta: Stop
    usage: Usage


class MessageStop(Struct):
    type: Literal["message_stop"] = "message_stop"


class ErrorInfo(Struct):
    type: str
    message: str


class ErrorResponse(Struct, kw_only=True):
    type: Literal["error"] = "error"
    error: ErrorInfo


EVENTS = (MessageStart, BlockStart, BlockDelta, BlockStop, MessageDelta, MessageStop, ErrorResponse)
_DELTAS: dict[str, type[TextDelta | ThinkingDelta | InputJsonDelta]] = {
    "text": TextDelta,
    "reasoning": ThinkingDelta,
    "call": InputJsonDelta,
}


def error_body(error: ApiError) -> ErrorResponse:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    message = error.message
    if isinstance(error, ContextLengthError):  # on these words Claude Code compacts its history
        counts = f": {error.tokens} tokens > {error.most} maximum" if error.tokens else ""
        message = f"prompt is too long{counts}. {message}"
    return ErrorResponse(error=ErrorInfo(kind, message))


class MessageFormatter(BlockFormatter):
    def error_event(self, error: ApiError) -> bytes:
        return encode_events([error_body(error)])

    def _final_response(self) -> Message:
        content = [_output_block(block, block.text) for block in self._parser.blocks]
        return self._message(content, self._stop())

    def _stream_start(self) -> Events:
        yield MessageStart(message=self._message([], Stop(None, None)))

    def _block_start(self, block: Block) -> Events:
        yield BlockStart(index=block.index, content_block=_output_block(block, ""))

    def _block_delta(self, block: Block, text: str) -> Events:
        yield BlockDelta(index=block.index, delta=_DELTAS[block.kind](text))

    def _block_stop(self, block: Block) -> Events:
        yield BlockStop(index=block.index)

    def _stream_stop(self) -> Events:
        yield MessageDelta(delta=self._stop(), usage=self._usage())
        yield MessageStop()

    def _message(self, content: list[OutputBlock], stop: Stop) -> Message:
        return Message(
            id=f"msg_{self._run.id}",
            model=self._run.model,
            content=content,
            stop_reason=stop.stop_reason,
            stop_sequence=stop.stop_sequence,
            usage=self._usage(),
        )

    def _stop(self) -> Stop:
        if self._last_delta.stop_string is not None:
            return Stop("stop_sequence", self._last_delta.stop_string)
        if self._last_delta.finish in ("length", "abort"):
            clipped = self._run.prompts[0].params.max_tokens != self._run.request.max_tokens
            return Stop("model_context_window_exceeded" if clipped else "max_tokens", None)
        return Stop("tool_use" if self._parser.has_complete_call else "end_turn", None)

    def _usage(self) -> Usage:
        run = self._run
        return Usage(
            input_tokens=run.prompt_tokens - run.cached_tokens,
            cache_read_input_tokens=run.cached_tokens,
            output_tokens=run.completion_tokens,
        )


def _output_block(block: Block, text: str) -> OutputBlock:
    if block.kind == "reasoning":
        return ThinkingBlock(text)
    if block.kind == "call":
        arguments: Json = {}
        # A call that is cut short keeps the arguments that Anthropic's client would get by stream.
        with contextlib.suppress(ValueError):
            arguments = parse_arguments(text) or from_json(text, allow_partial=True)
        return ToolUseBlock(block.call_id, block.name, arguments)
    return TextBlock(text)
