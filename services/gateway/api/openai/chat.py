"""The body of /v1/chat/completions, and how it becomes a `TextRequest`."""

from typing import Annotated, Literal

from msgspec import Struct

from baton.services.gateway.api.messages import (
    MESSAGES_LIMIT,
    TOOLS_LIMIT,
    ContentPart,
    Function,
    ToolMode,
    ToolName,
    text_of,
    tool_call,
    tool_fields,
    tool_result,
)
from baton.services.gateway.api.openai.fields import SharedFields, shared_options
from baton.services.gateway.api.unsupported import Unsupported, refuse_unsupported
from baton.services.gateway.errors import bad_field
from baton.services.gateway.http.bodies import convert
from baton.services.gateway.request import Chat, Json, Positive, TextRequest, TokenBudget, TopCount

_UNSUPPORTED: Unsupported = {
    "audio": (),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "web_search_options": (),
}


class CalledFunction(Struct):
    name: str
    arguments: str | Json = ""


class ToolCall(Struct):
    function: CalledFunction
    id: str = ""


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    is_error: bool | None = None
    refusal: str | None = None
    function_call: None = None
    audio: None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class Named(Struct):
    name: ToolName


class NamedTool(Struct):
    function: Named
    type: Literal["function"] = "function"


class AllowedTools(Struct):
    tools: Annotated[list[NamedTool], TOOLS_LIMIT]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: Named | None = None
    allowed_tools: AllowedTools | None = None

    def read(self) -> tuple[ToolMode, str | list[str]]:
        """The mode and the names, for `tool_fields`."""
        if self.type == "function" and self.function:
            return "required", self.function.name
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            return allowed.mode, [tool.function.name for tool in allowed.tools]
        raise bad_field(f"tool_choice.{self.type}", "is required")


class ChatFields(Struct, kw_only=True):
    """The fields of a chat request that decide its prompt."""

    messages: Annotated[list[Message], MESSAGES_LIMIT]
    tools: Annotated[list[Tool], TOOLS_LIMIT] = []
    tool_choice: ToolMode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    thinking_token_budget: TokenBudget | None = None
    chat_template_kwargs: Json = {}


class ChatBody(SharedFields, kw_only=True):
    """The fields of a chat request that decide its sampling and its response."""

    max_completion_tokens: Positive | None = None
    max_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0


def read_chat(fields: Json) -> Chat:
    refuse_unsupported(fields, _UNSUPPORTED)
    body = convert(fields, ChatFields)
    if body.continue_final_message and body.add_generation_prompt:
        raise bad_field("continue_final_message", "does not go with `add_generation_prompt`")
    choice, functions = body.tool_choice, [tool.function for tool in body.tools]
    mode, named = (choice, None) if isinstance(choice, str) else choice.read()
    return Chat(
        messages=[_message(f"messages[{i}]", each) for i, each in enumerate(body.messages)],
        add_generation_prompt=body.add_generation_prompt is not False
        and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
        reasoning_effort=body.reasoning_effort,
        variables=body.chat_template_kwargs,
        include_reasoning=body.include_reasoning,
        thinking_budget=body.thinking_token_budget,
        **tool_fields(functions, mode, named, body.parallel_tool_calls),
    )


def parse_chat(fields: Json) -> tuple[ChatBody, TextRequest]:
    chat, body = read_chat(fields), convert(fields, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise bad_field("top_logprobs", "needs `logprobs: true`")
    return body, TextRequest(
        prompts=[chat],
        prompt_field="messages",
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
        **shared_options(fields, body),
    )


def _message(path: str, message: Message) -> Json:
    calls = message.tool_calls or []
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning or message.reasoning_content,
        "tool_calls": [tool_call(c.id, c.function.name, c.function.arguments) for c in calls],
        "tool_call_id": message.tool_call_id,
    }
    content = text_of(f"{path}.content", message.content) or message.refusal or ""
    content = tool_result(content, is_error=message.is_error)
    return {"role": message.role, "content": content} | {k: v for k, v in optional.items() if v}
