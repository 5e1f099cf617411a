"""The body of /v1/responses, and how it becomes a `TextRequest`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from baton.services.gateway.api.messages import (
    MAX_MESSAGES,
    TOOLS_LIMIT,
    ToolMode,
    ToolName,
    tool_fields,
)
from baton.services.gateway.api.openai.responses.items import Item, item_messages
from baton.services.gateway.api.openai.responses.tools import Tool, Toolbox, function_name
from baton.services.gateway.api.structured_outputs import (
    ResponseFormat,
    StructuredOutputFields,
    single_constraint,
)
from baton.services.gateway.api.unsupported import (
    Unsupported,
    refuse_unhandled,
    refuse_unsupported,
)
from baton.services.gateway.errors import bad_field
from baton.services.gateway.http.bodies import convert
from baton.services.gateway.request import (
    MARK_SECONDS,
    Chat,
    Json,
    OutputConstraint,
    Positive,
    PromptText,
    Sampling,
    ServingOptions,
    TextRequest,
    TokenBudget,
)

_UNSUPPORTED: Unsupported = {
    "background": (False,),
    "context_management": ([],),
    "conversation": (),
    "n": (1,),
    "prompt": (),
    "truncation": ("disabled",),
}
# The other values of `include` ask for parts of items that Baton never writes.
_LOGPROBS = "message.output_text.logprobs"


class AllowedTool(Struct, omit_defaults=True):
    type: Literal["function", "custom", "namespace", "tool_search", "web_search"]
    name: ToolName | None = None
    namespace: ToolName | None = None

    def functions(self, toolbox: Toolbox) -> list[str]:
        """The names by which the model calls this tool, or the tools of this namespace."""
        if self.type in ("tool_search", "web_search"):
            return [self.type] if self.type in toolbox.targets else []
        if self.name is None:
            raise bad_field("tool_choice.tools", "each needs its `name`")
        if self.type == "namespace":
            return [name for name, each in toolbox.targets.items() if each.namespace == self.name]
        return [function_name(self.namespace, self.name)]


class ToolChoice(Struct, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: ToolName | None = None
    namespace: ToolName | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[AllowedTool], TOOLS_LIMIT] | None = None

    def read(self, toolbox: Toolbox) -> tuple[ToolMode, str | list[str]]:
        """The mode and the names, for `tool_fields`."""
        if self.type != "allowed_tools":
            if self.name is None:
                raise bad_field("tool_choice.name", "is required")
            return "required", function_name(self.namespace, self.name)
        if self.tools is None:
            raise bad_field("tool_choice.tools", "is required")
        return self.mode or "auto", [n for tool in self.tools for n in tool.functions(toolbox)]


class Text(Struct, frozen=True):
    format: ResponseFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(Struct, frozen=True):
    effort: str | None = None


class ResponsesBody(Sampling, kw_only=True):
    model: str = ""
    input: PromptText | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    previous_response_id: Annotated[str, Meta(max_length=200)] | None = None
    store: bool = True
    max_output_tokens: Positive | None = None
    tools: Annotated[list[Tool], TOOLS_LIMIT] = msgspec.field(default_factory=list)
    tool_choice: ToolMode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    include_reasoning: bool = True
    thinking_token_budget: TokenBudget | None = None
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    text: Text = Text()
    include: list[str] = msgspec.field(default_factory=list)
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    stream: bool = False
    prompt_cache_key: str = ""


FIELDS = (ResponsesBody, StructuredOutputFields, ServingOptions)


@dataclass
class Turn:
    """A checked request, and the conversation that it continues."""

    body: ResponsesBody
    serving: ServingOptions
    constraint: OutputConstraint | None
    toolbox: Toolbox
    items: list[Item]  # the body's own input
    earlier: list[Item] = field(default_factory=list)  # the previous response's input and output

    def request(self) -> TextRequest:
        body, toolbox = self.body, self.toolbox
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        if not (messages := item_messages(self.earlier, self.items, toolbox)):
            raise bad_field("input", "must not be empty")
        choice = body.tool_choice
        mode, named = (choice, None) if isinstance(choice, str) else choice.read(toolbox)
        verbosity = {"verbosity": body.text.verbosity} if body.text.verbosity else {}
        chat = Chat(
            messages=[*system, *messages],
            reasoning_effort=body.reasoning.effort,
            include_reasoning=body.include_reasoning,
            thinking_budget=body.thinking_token_budget,
            variables=verbosity | body.chat_template_kwargs,
            deferred_tools=frozenset(toolbox.deferred),
            **tool_fields(toolbox.functions, mode, named, body.parallel_tool_calls),
        )
        return TextRequest(
            model=body.model,
            prompts=[chat],
            prompt_field="input",
            sampling=body,
            serving=self.serving,
            cache_seconds=MARK_SECONDS if self.body.prompt_cache_key else 0,
            constraint=self.constraint,
            max_tokens=body.max_output_tokens,
        )


def read_turn(fields: Json) -> Turn:
    refuse_unhandled(fields, FIELDS)
    refuse_unsupported(fields, _UNSUPPORTED)
    body = convert(fields, ResponsesBody)
    if body.input == "":
        raise bad_field("input", "must not be empty")
    if _LOGPROBS in body.include:
        raise bad_field("include", f"{_LOGPROBS!r} is not supported")
    constraint = single_constraint(
        body.text.format.constraint("text.format") if body.text.format else None,
        convert(fields, StructuredOutputFields).constraint(),
    )
    items = [Item(content=body.input)] if isinstance(body.input, str) else list(body.input)
    return Turn(body, convert(fields, ServingOptions), constraint, Toolbox(body.tools), items)


def parse_responses(fields: Json) -> tuple[Turn, TextRequest]:
    """Reads a request where nothing is stored, as in a batch."""
    refuse_unsupported(fields, {"previous_response_id": ()})
    turn = read_turn(fields | {"store": False})
    return turn, turn.request()
