"""The Messages routes, and how their bodies become a `TextRequest`."""

from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Struct, field, structs

from baton.services.gateway.api.anthropic.output import (
    EVENTS,
    ErrorResponse,
    Message,
    MessageFormatter,
    TokenCount,
)
from baton.services.gateway.api.messages import (
    MESSAGES_LIMIT,
    TOOLS_LIMIT,
    Function,
    TextPart,
    ToolMode,
    ToolName,
    effort_variables,
    joined,
    text_of,
    text_of_part,
    tool_call,
    tool_fields,
    tool_result,
)
from baton.services.gateway.api.schema_page import error_docs, request_docs
from baton.services.gateway.api.streaming import GenerationResponse
from baton.services.gateway.api.structured_outputs import ResponseFormat, single_constraint
from baton.services.gateway.api.unsupported import Unsupported, refuse_unhandled, refuse_unsupported
from baton.services.gateway.http.bodies import convert, read_body
from baton.services.gateway.http.responses import json_response
from baton.services.gateway.pipeline import Pipeline
from baton.services.gateway.request import (
    Chat,
    Json,
    ModelDefaults,
    Positive,
    Sampling,
    ServingOptions,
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
    format: ResponseFormat | None = None


class Conversation(Struct, kw_only=True):
    model: str = ""
    messages: Annotated[list[Turn], MESSAGES_LIMIT]
    system: str | list[TextPart] = ""
    tools: Annotated[list[Tool], TOOLS_LIMIT] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: Json = {}


class Options(Struct, kw_only=True):
    max_tokens: Positive
    stop_sequences: Stops = []
    stream: bool = False


_FIELDS = (Conversation, Options, ModelDefaults, ServingOptions)


def anthropic_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(tags=["Anthropic"], responses=error_docs(ErrorResponse))

    def read(fields: Json) -> Conversation:
        refuse_unsupported(fields, _UNSUPPORTED)
        body = convert(fields, Conversation)
        pipeline.adapter_for(body.model)
        return body

    def parse(fields: Json) -> tuple[TextRequest, bool]:
        """Returns the request, and whether to stream the response."""
        refuse_unhandled(fields, _FIELDS)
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
            serving=convert(fields, ServingOptions),
            constraint=single_constraint(
                *(each.constraint(name) for name, each in formats.items() if each)
            ),
            max_tokens=options.max_tokens,
        )
        return request, options.stream

    @routes.post("/v1/messages", **request_docs(_FIELDS, answer=Message, events=EVENTS))
    async def messages(request: Request) -> Response:
        parsed, stream = await read_body(request, parse)
        run = await pipeline.prepare(parsed)
        return GenerationResponse(run, MessageFormatter(run), stream=stream)

    @routes.post("/v1/messages/count_tokens", **request_docs(Conversation, answer=TokenCount))
    async def count_tokens(request: Request) -> Response:
        chat = await read_body(request, lambda fields: _chat(read(fields)))
        _, encoding = await pipeline.tokenize("messages", chat)
        return json_response(TokenCount(len(encoding)))

    return routes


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
        **tool_fields(tools, _TOOL_MODES[choice.type], named, not choice.disable_parallel_tool_use),
    )


def _messages(path: str, turn: Turn) -> list[Json]:
    """Converts one turn to template messages, in which each tool result is a message."""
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
