"""The body of /v1/responses, and how it becomes a `TextRequest`. Nothing is stored."""

from typing import Annotated, Literal

from msgspec import Struct, field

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
    tool_call,
    tool_fields,
    tool_result,
)
from baton.services.gateway.api.structured_outputs import (
    ResponseFormat,
    StructuredOutputFields,
    single_constraint,
)
from baton.services.gateway.api.unsupported import Unsupported, refuse_unsupported
from baton.services.gateway.errors import bad_field
from baton.services.gateway.http.bodies import convert
from baton.services.gateway.request import (
    Chat,
    Json,
    Positive,
    PromptText,
    Sampling,
    ServingOptions,
    TextRequest,
)

_UNSUPPORTED: Unsupported = {
    "background": (False,),
    "context_management": ([],),
    "conversation": (),
    "include": ([], ["reasoning.encrypted_content"]),
    "n": (1,),
    "previous_response_id": (),
    "prompt": (),
    "truncation": ("disabled",),
}


class Item(Struct):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[TextPart] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | list[TextPart] = ""
    is_error: bool | None = None


class FunctionTool(Function, kw_only=True):
    type: Literal["function"]


class NamedTool(Struct):
    type: Literal["function"]
    name: ToolName


class Text(Struct, frozen=True):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(Struct, frozen=True):
    effort: str | None = None


class ResponsesBody(Sampling, kw_only=True):
    model: str = ""
    input: PromptText | Annotated[list[Item], MESSAGES_LIMIT]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: Annotated[list[FunctionTool], TOOLS_LIMIT] = field(default_factory=list)
    tool_choice: ToolMode | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: Json = field(default_factory=dict)
    text: Text = Text()
    metadata: dict[str, str] = field(default_factory=dict)
    stream: bool = False


def parse_responses(fields: Json) -> tuple[ResponsesBody, TextRequest]:
    refuse_unsupported(fields, _UNSUPPORTED)
    body = convert(fields, ResponsesBody)
    if not body.input:
        raise bad_field("input", "must not be empty")
    items = [Item(content=body.input)] if isinstance(body.input, str) else body.input
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    choice = body.tool_choice
    named = None if isinstance(choice, str) else choice.name
    mode: ToolMode = choice if isinstance(choice, str) else "required"
    chat = Chat(
        messages=[*system, *_messages(items)],
        variables=effort_variables(body.reasoning.effort) | body.chat_template_kwargs,
        **tool_fields(body.tools, mode, named, body.parallel_tool_calls),
    )
    constraint = body.text.format.constraint("text.format") if body.text.format else None
    return body, TextRequest(
        model=body.model,
        prompts=[chat],
        prompt_field="input",
        sampling=body,
        serving=convert(fields, ServingOptions),
        constraint=single_constraint(
            constraint, convert(fields, StructuredOutputFields).constraint()
        ),
        max_tokens=body.max_output_tokens,
    )


def _messages(items: list[Item]) -> list[Json]:
    """Converts input items to template messages. Consecutive assistant items become one."""
    messages: list[Json] = []
    for number, item in enumerate(items):
        text = text_of(f"input[{number}].content", item.content)
        if item.type == "function_call_output":
            output = text_of(f"input[{number}].output", item.output)
            output = tool_result(output, is_error=item.is_error)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": text})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": []})
            turn = messages[-1]
            if item.type == "function_call":
                call = tool_call(item.call_id, item.name, item.arguments)
                turn.setdefault("tool_calls", []).append(call)
            elif item.type == "reasoning":
                turn.setdefault("reasoning_content", []).append(text)
            else:
                turn["content"].append(text)
    # Joined at the end, since appending each item to a string would take quadratic time.
    for turn in messages:
        if turn["role"] == "assistant":
            turn |= {
                key: joined(turn[key]) for key in ("content", "reasoning_content") if key in turn
            }
    return messages
