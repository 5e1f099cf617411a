"""Anthropic's Messages API."""

import contextlib
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Struct, field, structs
from pydantic_core import from_json

from baton.services.gateway.api import events, schemas
from baton.services.gateway.api.block_events import BlockFormat, Events
from baton.services.gateway.api.messages import (
    FEW_TOOLS,
    SOME_MESSAGES,
    Function,
    TextPart,
    ToolMode,
    ToolName,
    effort_variables,
    joined,
    offer,
    text_of,
    text_of_part,
    tool_call,
    tool_result,
)
from baton.services.gateway.api.openapi import takes
from baton.services.gateway.api.streaming import Answer
from baton.services.gateway.api.structured_outputs import Format, one_shape
from baton.services.gateway.api.unsupported import refuse_unread
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.bodies import (
    Unsupported,
    convert,
    json_response,
    read_body,
    refuse_unsupported,
)
from baton.services.gateway.pipeline import Pipeline, Run
from baton.services.gateway.reply.parser import Block, parse_arguments
from baton.services.gateway.request import (
    Chat,
    Handling,
    Json,
    ModelDefaults,
    Positive,
    Sampling,
    Stops,
    TextRequest,
)

_UNSUPPORTED: Unsupported = {"container": (), "mcp_servers": ([],)}
_TOOL_MODES: dict[str, ToolMode] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# For each kind of block, the type of its deltas and the field that holds their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class ContentBlock(TextPart):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = field(default_factory=dict)
    tool_use_id: str = ""
    content: str | list[TextPart] | None = None
    is_error: bool | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class Tool(Struct):
    name: ToolName
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class ToolChoice(Struct, frozen=True):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Struct):
    type: str


class OutputConfig(Struct, frozen=True):
    effort: str | None = None
    format: Format | None = None


class Conversation(Struct, kw_only=True):
    model: str = ""
    messages: Annotated[list[Turn], SOME_MESSAGES]
    system: str | list[TextPart] = ""
    tools: Annotated[list[Tool], FEW_TOOLS] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the older place of `output_config.format`
    chat_template_kwargs: Json = {}


class Options(Struct, kw_only=True):
    max_tokens: Positive
    stop_sequences: Stops = []
    stream: bool = False


_FIELDS = (Conversation, Options, ModelDefaults, Handling)


def anthropic_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(tags=["Anthropic"])

    def read(fields: Json) -> Conversation:
        refuse_unsupported(fields, _UNSUPPORTED)
        body = convert(fields, Conversation)
        pipeline.adapter_for(body.model)
        return body

    def parse(fields: Json) -> tuple[TextRequest, bool]:
        """The request, and whether to stream its answer."""
        refuse_unread(fields, _FIELDS)
        options, chosen = convert(fields, Options), convert(fields, ModelDefaults)
        body = read(fields)
        formats = {
            "output_config.format": body.output_config.format,
            "output_format": body.output_format,
        }
        request = TextRequest(
            model=body.model,
            prompts=[_chat(body)],
            prompt_field="messages",
            sampling=Sampling(stop=options.stop_sequences, **structs.asdict(chosen)),
            handling=convert(fields, Handling),
            shape=one_shape(*(each.shape(name) for name, each in formats.items() if each)),
            max_tokens=options.max_tokens,
        )
        return request, options.stream

    @routes.post("/v1/messages", **takes(_FIELDS, answer=schemas.Message, events=events.MESSAGE))
    async def messages(request: Request) -> Response:
        parsed, stream = await read_body(request, parse)
        run = await pipeline.prepare(parsed)
        return Answer(run, MessageFormat(run), stream=stream)

    @routes.post("/v1/messages/count_tokens", **takes(Conversation, answer=schemas.TokenCount))
    async def count_tokens(request: Request) -> Response:
        chat = await read_body(request, lambda fields: _chat(read(fields)))
        _, encoding = await pipeline.tokenize("messages", chat)
        return json_response({"input_tokens": len(encoding)})

    return routes


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


def _chat(body: Conversation) -> Chat:
    system = text_of("system", body.system)
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for number, turn in enumerate(body.messages):
        messages += _messages(f"messages[{number}].content", turn)
    variables = effort_variables(body.output_config.effort)
    if body.thinking:
        variables["enable_thinking"] = body.thinking.type != "disabled"
    tools = [Function(t.name, t.description, t.input_schema, t.strict) for t in body.tools]
    choice = body.tool_choice
    named = choice.name if choice.type == "tool" else None
    begun = messages[-1]["role"] == "assistant"
    return Chat(
        messages=messages,
        add_generation_prompt=not begun,
        continue_final_message=begun,
        variables=variables | body.chat_template_kwargs,
        **offer(tools, _TOOL_MODES[choice.type], named, not choice.disable_parallel_tool_use),
    )


def _messages(path: str, turn: Turn) -> list[Json]:
    """Templates want each tool result as a message of its own."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    message: Json = {"role": turn.role}
    results, texts, thoughts = [], [], []
    for number, block in enumerate(turn.content):
        if block.type == "tool_result":
            content = text_of(f"{path}[{number}].content", block.content)
            content = tool_result(content, is_error=block.is_error)
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
        elif block.type == "tool_use":
            call = tool_call(block.id, block.name, block.input)
            message.setdefault("tool_calls", []).append(call)
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        else:
            texts.append(text_of_part(f"{path}[{number}]", block))
    if thoughts:
        message["reasoning_content"] = joined(thoughts)
    message["content"] = "\n".join(texts)
    return [*results, message] if texts or not results else results


class MessageFormat(BlockFormat):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._head = {
            "id": f"msg_{run.id}",
            "type": "message",
            "role": "assistant",
            "model": run.model,
        }

    def failure(self, error: ApiError) -> bytes:
        return self._encode([error_body(error)])

    def _answer(self) -> Json:
        content = [_content(block, block.text) for block in self._reply.blocks]
        return {**self._head, "content": content, **self._stop(), "usage": self._usage()}

    def _began(self) -> Events:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": {**self._head, **empty, "usage": self._usage()}}

    def _opened(self, block: Block) -> Events:
        content = _content(block, "")
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _grew(self, block: Block, text: str) -> Events:
        kind, name = _DELTAS[block.kind]
        delta = {"type": kind, name: text}
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def _closed(self, block: Block) -> Events:
        yield {"type": "content_block_stop", "index": block.index}

    def _ended(self) -> Events:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _stop(self) -> Json:
        reason = "tool_use" if self._reply.called else "end_turn"
        if self._last.stop_string is not None:
            reason = "stop_sequence"
        elif self._last.finish == "length":
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": self._last.stop_string}

    def _usage(self) -> Json:
        run = self._run
        return {
            "input_tokens": run.prompt_tokens - run.cached_tokens,
            "cache_read_input_tokens": run.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": run.completion_tokens,
        }


def _content(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    if block.kind == "call":
        arguments: Json = {}
        # Of a call that is cut short, this keeps what Anthropic's client does of a stream.
        with contextlib.suppress(ValueError):
            arguments = parse_arguments(text) or from_json(text, allow_partial=True)
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    return {"type": "text", "text": text}
