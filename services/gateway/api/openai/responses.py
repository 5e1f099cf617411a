"""/v1/responses, with nothing stored between requests."""

import itertools
import time
from bisect import bisect_left
from typing import Annotated, Literal

from msgspec import Struct, field, structs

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
    tool_call,
    tool_result,
)
from baton.services.gateway.api.openai.formatter import error_body
from baton.services.gateway.api.structured_outputs import Format, ShapeFields, one_shape
from baton.services.gateway.errors import ApiError, bad_field
from baton.services.gateway.http.bodies import Unsupported, convert, refuse_unsupported
from baton.services.gateway.pipeline import Run
from baton.services.gateway.reply.parser import Block
from baton.services.gateway.request import (
    Chat,
    Handling,
    Json,
    Positive,
    PromptText,
    Sampling,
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
# For each kind of block, the type of its events and the field of the last that holds its text.
_EVENTS = {
    "reasoning": ("response.reasoning_text", "text"),
    "text": ("response.output_text", "text"),
    "call": ("response.function_call_arguments", "arguments"),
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
    format: Format | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(Struct, frozen=True):
    effort: str | None = None


class ResponsesBody(Sampling, kw_only=True):
    model: str = ""
    input: PromptText | Annotated[list[Item], SOME_MESSAGES]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: Annotated[list[FunctionTool], FEW_TOOLS] = field(default_factory=list)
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
        **offer(body.tools, mode, named, body.parallel_tool_calls),
    )
    shape = body.text.format.shape("text.format") if body.text.format else None
    return body, TextRequest(
        model=body.model,
        prompts=[chat],
        prompt_field="input",
        sampling=body,
        handling=convert(fields, Handling),
        shape=one_shape(shape, convert(fields, ShapeFields).shape()),
        max_tokens=body.max_output_tokens,
    )


def _messages(items: list[Item]) -> list[Json]:
    """The items of one turn of the assistant are one message to a template."""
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
    # Joined only now: adding each item to a string takes time in the square of their number.
    for turn in messages:
        if turn["role"] == "assistant":
            turn |= {
                key: joined(turn[key]) for key in ("content", "reasoning_content") if key in turn
            }
    return messages


class ResponsesFormat(BlockFormat):
    def __init__(self, run: Run, body: ResponsesBody) -> None:
        super().__init__(run)
        self._token = run.id
        self._sequence = itertools.count()
        params = run.prompts[0].params
        repeated = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls")
        self._head = {name: getattr(body, name) for name in repeated} | {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": int(time.time()),
            "model": run.model,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": list(map(structs.asdict, body.tools)),
            "tool_choice": body.tool_choice,
            "store": False,
            "error": None,
        }

    def failure(self, error: ApiError) -> bytes:
        # The `error` object is what makes the openai client raise.
        body = error_body(error)
        return self._encode([body["error"] | body | {"type": "error"}])

    def _answer(self) -> Json:
        run, cut = self._run, self._last.finish == "length"
        reasoning_tokens = bisect_left(self._offsets, self._reply.reasoning_characters)
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block, done=True) for block in self._reply.blocks],
            "usage": {
                "input_tokens": run.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": run.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": run.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": run.prompt_tokens + run.completion_tokens,
            },
        }

    def _began(self) -> Events:
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": self._head | {"status": "in_progress", "output": []}}

    def _opened(self, block: Block) -> Events:
        item = self._item(block, done=False)
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._about(block, "response.content_part.added", part=_part(block, ""))

    def _grew(self, block: Block, text: str) -> Events:
        yield self._about(block, f"{_EVENTS[block.kind][0]}.delta", delta=text)

    def _closed(self, block: Block) -> Events:
        kind, name = _EVENTS[block.kind]
        yield self._about(block, f"{kind}.done", **{name: block.text})
        if block.kind != "call":
            yield self._about(block, "response.content_part.done", part=_part(block, block.text))
        item = self._item(block, done=True)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _ended(self) -> Events:
        answer = self._answer()
        yield {"type": f"response.{answer['status']}", "response": answer}

    def _encode(self, events: list[Json]) -> bytes:
        return super()._encode([e | {"sequence_number": next(self._sequence)} for e in events])

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("response.output_text"):
            fields["logprobs"] = []
        return {"type": kind, "item_id": self._id(block), "output_index": block.index, **fields}

    def _id(self, block: Block) -> str:
        return f"item_{self._token}_{block.index}"

    def _item(self, block: Block, *, done: bool) -> Json:
        cut_last = self._last.finish == "length" and block is self._reply.blocks[-1]
        cut = not block.whole if block.kind == "call" else cut_last
        status = "in_progress" if not done else "incomplete" if cut else "completed"
        item: Json = {"id": self._id(block), "status": status}
        if block.kind == "call":
            call = {"type": "function_call", "call_id": block.call_id, "name": block.name}
            return item | call | {"arguments": block.text if done else ""}
        item["content"] = [_part(block, block.text)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
