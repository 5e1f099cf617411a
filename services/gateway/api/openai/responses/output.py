"""Turns a reply's blocks into the output items and events of /v1/responses."""

import itertools
from bisect import bisect_left
from functools import cached_property

from msgspec import UNSET
from msgspec.structs import replace

from baton.services.gateway.api.block_events import BlockFormatter, Events, encode_events
from baton.services.gateway.api.openai.responses import types
from baton.services.gateway.api.openai.responses.request import Turn
from baton.services.gateway.api.openai.responses.tools import (
    CustomTool,
    InputReader,
    ToolSearch,
    custom_input,
)
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.errors import error_body
from baton.services.gateway.reply.blocks import Block
from baton.services.gateway.reply.calls.literals import parse_arguments
from baton.services.gateway.run import Run


class ResponsesFormatter(BlockFormatter):
    def __init__(self, run: Run, turn: Turn) -> None:
        super().__init__(run)
        self._targets, self._body = turn.toolbox.targets, turn.body
        self._input = InputReader()  # of the open block, if that calls a custom tool
        self._next_number = itertools.count().__next__  # an event's `sequence_number`

    @cached_property
    def _in_progress(self) -> types.ModelResponse:
        run, body, params = self._run, self._body, self._run.prompts[0].params
        return types.ModelResponse(
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            metadata=body.metadata,
            parallel_tool_calls=body.parallel_tool_calls,
            # The run's id is in logs, which must not be enough to read a stored response.
            id=f"resp_{run.id[:16]}{run.secret}",
            created_at=run.created,
            model=run.model,
            temperature=params.temperature,
            top_p=params.top_p,
            tools=body.tools,
            tool_choice=body.tool_choice,
            previous_response_id=body.previous_response_id,
            store=body.store,
        )

    def error_event(self, error: ApiError) -> bytes:
        info, number = error_body(error).error, self._next_number()
        event = types.ErrorEvent("error", number, info.message, info.param, info.code, info)
        return encode_events([event])

    def _final_response(self) -> types.ModelResponse:
        return self.final_response

    @cached_property
    def final_response(self) -> types.ModelResponse:
        """The finished response. Until it is sent, a store may still change its `store`."""
        run, cut_short = self._run, self._last_delta.finish in ("length", "abort")
        reasoning_tokens = bisect_left(self._offsets, self._parser.reasoning_characters)
        return replace(
            self._in_progress,
            status="incomplete" if cut_short else "completed",
            incomplete_details=types.IncompleteDetails() if cut_short else None,
            output=[self._item(block, done=True) for block in self._parser.blocks],
            usage=types.Usage(
                input_tokens=run.prompt_tokens,
                input_tokens_details=types.InputTokensDetails(run.cached_tokens),
                output_tokens=run.completion_tokens,
                output_tokens_details=types.OutputTokensDetails(reasoning_tokens),
                total_tokens=run.prompt_tokens + run.completion_tokens,
            ),
        )

    def _stream_start(self) -> Events:
        yield types.ResponseEvent("response.created", self._next_number(), self._in_progress)
        yield types.ResponseEvent("response.in_progress", self._next_number(), self._in_progress)

    def _block_start(self, block: Block) -> Events:
        self._input, item = InputReader(), self._item(block, done=False)
        yield types.ItemEvent("response.output_item.added", self._next_number(), block.index, item)
        if block.kind != "call":
            part = _part(block, "")
            yield types.PartEvent("response.content_part.added", *self._place(block), part)

    def _block_delta(self, block: Block, text: str) -> Events:
        if block.kind == "text":
            yield types.TextDelta("response.output_text.delta", *self._place(block), text)
        elif block.kind == "reasoning":
            yield types.ReasoningDelta("response.reasoning_text.delta", *self._place(block), text)
        elif isinstance(tool := self._targets[block.name].tool, CustomTool):
            yield from self._input_delta(block, self._input.read(text))
        elif not isinstance(tool, ToolSearch):
            place = self._place(block)
            yield types.ArgumentsDelta("response.function_call_arguments.delta", *place, text)

    def _input_delta(self, block: Block, text: str) -> Events:
        if text:
            place = self._place(block)
            yield types.InputDelta("response.custom_tool_call_input.delta", *place, text)

    def _block_stop(self, block: Block) -> Events:
        item, text = self._item(block, done=True), block.text
        if isinstance(item, types.MessageItem):
            yield types.TextDone("response.output_text.done", *self._place(block), text)
        elif isinstance(item, types.ReasoningItem):
            yield types.ReasoningDone("response.reasoning_text.done", *self._place(block), text)
        elif isinstance(item, types.FunctionCallItem):
            place = self._place(block)
            yield types.ArgumentsDone("response.function_call_arguments.done", *place, text)
        elif isinstance(item, types.CustomToolCallItem):
            yield from self._input_delta(block, item.input[self._input.length :])
            place = self._place(block)
            yield types.InputDone("response.custom_tool_call_input.done", *place, item.input)
        if block.kind != "call":
            part = _part(block, block.text)
            yield types.PartEvent("response.content_part.done", *self._place(block), part)
        yield types.ItemEvent("response.output_item.done", self._next_number(), block.index, item)

    def _stream_stop(self) -> Events:
        response, number = self.final_response, self._next_number()
        if response.status == "completed":
            yield types.ResponseEvent("response.completed", number, response)
        else:
            yield types.ResponseEvent("response.incomplete", number, response)

    def _place(self, block: Block) -> tuple[int, str, int]:
        """The `sequence_number`, `item_id` and `output_index` of the next event about `block`."""
        return self._next_number(), self._item_id(block), block.index

    def _item_id(self, block: Block) -> str:
        return types.item_id(self._in_progress.id, block.index)

    def _item(self, block: Block, *, done: bool) -> types.OutputItem:
        item_id = self._item_id(block)
        status = self._final_status(block) if done else "in_progress"
        if block.kind == "call":
            return self._call_item(block, status, block.text if done else "")
        if block.kind == "reasoning":
            content = [types.ReasoningText(block.text)] if done else []
            return types.ReasoningItem(item_id, status, content)
        return types.MessageItem(item_id, status, [types.OutputText(block.text)] if done else [])

    def _call_item(self, block: Block, status: types.Status, arguments: str) -> types.OutputItem:
        tool, namespace, _ = self._targets[block.name]
        head = self._item_id(block), status, block.call_id
        if isinstance(tool, ToolSearch):
            return types.ToolSearchCallItem(*head, parse_arguments(arguments) or {})
        if isinstance(tool, CustomTool):
            text = custom_input(arguments)
            return types.CustomToolCallItem(*head, tool.name, text, namespace or UNSET)
        return types.FunctionCallItem(*head, tool.name, arguments, namespace or UNSET)

    def _final_status(self, block: Block) -> types.Status:
        if block.kind == "call":
            return "completed" if block.complete else "incomplete"
        cut_short = (
            self._last_delta.finish in ("length", "abort") and block is self._parser.blocks[-1]
        )
        return "incomplete" if cut_short else "completed"


def _part(block: Block, text: str) -> types.OutputText | types.ReasoningText:
    return types.ReasoningText(text) if block.kind == "reasoning" else types.OutputText(text)
