"""Turns a reply's blocks into the output items and events of /v1/responses."""

import itertools
import time
from bisect import bisect_left

from msgspec.structs import replace

from baton.services.gateway.api.block_events import BlockFormatter, Events, encode_events
from baton.services.gateway.api.openai import responses_types as types
from baton.services.gateway.api.openai.responses import ResponsesBody
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.errors import error_body
from baton.services.gateway.reply.blocks import Block
from baton.services.gateway.run import Run


class ResponsesFormatter(BlockFormatter):
    def __init__(self, run: Run, body: ResponsesBody) -> None:
        super().__init__(run)
        self._next_number = itertools.count().__next__  # an event's `sequence_number`
        params = run.prompts[0].params
        self._in_progress = types.ModelResponse(
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            metadata=body.metadata,
            parallel_tool_calls=body.parallel_tool_calls,
            id=f"resp_{run.id}",
            created_at=int(time.time()),
            model=run.model,
            temperature=params.temperature,
            top_p=params.top_p,
            tools=body.tools,
            tool_choice=body.tool_choice,
        )

    def error_event(self, error: ApiError) -> bytes:
        info, number = error_body(error).error, self._next_number()
        event = types.ErrorEvent("error", number, info.message, info.param, info.code, info)
        return encode_events([event])

    def _final_response(self) -> types.ModelResponse:
        run, cut_short = self._run, self._last_delta.finish == "length"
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
        item = self._item(block, done=False)
        yield types.ItemEvent("response.output_item.added", self._next_number(), block.index, item)
        if block.kind != "call":
            part = _part(block, "")
            yield types.PartEvent("response.content_part.added", *self._place(block), part)

    def _block_delta(self, block: Block, text: str) -> Events:
        place = self._place(block)
        if block.kind == "text":
            yield types.TextDelta("response.output_text.delta", *place, text)
        elif block.kind == "reasoning":
            yield types.ReasoningDelta("response.reasoning_text.delta", *place, text)
        else:
            yield types.ArgumentsDelta("response.function_call_arguments.delta", *place, text)

    def _block_stop(self, block: Block) -> Events:
        place = self._place(block)
        if block.kind == "text":
            yield types.TextDone("response.output_text.done", *place, block.text)
        elif block.kind == "reasoning":
            yield types.ReasoningDone("response.reasoning_text.done", *place, block.text)
        else:
            yield types.ArgumentsDone("response.function_call_arguments.done", *place, block.text)
        if block.kind != "call":
            part = _part(block, block.text)
            yield types.PartEvent("response.content_part.done", *self._place(block), part)
        item = self._item(block, done=True)
        yield types.ItemEvent("response.output_item.done", self._next_number(), block.index, item)

    def _stream_stop(self) -> Events:
        response, number = self._final_response(), self._next_number()
        if response.status == "completed":
            yield types.ResponseEvent("response.completed", number, response)
        else:
            yield types.ResponseEvent("response.incomplete", number, response)

    def _place(self, block: Block) -> tuple[int, str, int]:
        """The `sequence_number`, `item_id` and `output_index` of the next event about `block`."""
        return self._next_number(), self._item_id(block), block.index

    def _item_id(self, block: Block) -> str:
        return f"item_{self._run.id}_{block.index}"

    def _item(self, block: Block, *, done: bool) -> types.OutputItem:
        item_id = self._item_id(block)
        status = self._final_status(block) if done else "in_progress"
        if block.kind == "call":
            arguments = block.text if done else ""
            return types.FunctionCallItem(item_id, status, block.call_id, block.name, arguments)
        if block.kind == "reasoning":
            content = [types.ReasoningText(block.text)] if done else []
            return types.ReasoningItem(item_id, status, content)
        return types.MessageItem(item_id, status, [types.OutputText(block.text)] if done else [])

    def _final_status(self, block: Block) -> types.Status:
        if block.kind == "call":
            return "completed" if block.complete else "incomplete"
        cut_short = self._last_delta.finish == "length" and block is self._parser.blocks[-1]
        return "incomplete" if cut_short else "completed"


def _part(block: Block, text: str) -> types.OutputText | types.ReasoningText:
    return types.ReasoningText(text) if block.kind == "reasoning" else types.OutputText(text)
