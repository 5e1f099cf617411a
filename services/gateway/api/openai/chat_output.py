"""The response and the stream chunks of /v1/chat/completions."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from baton.proto.sampling import Logprob
from baton.services.gateway.api.openai.fields import SharedFields
from baton.services.gateway.api.openai.formatter import (
    DONE,
    Envelope,
    OpenAIFormatter,
    PromptLogprobs,
    Usage,
    lazy_choices,
)
from baton.services.gateway.http.errors import ErrorResponse
from baton.services.gateway.http.lazy_json import LazyArray, lazy_map
from baton.services.gateway.reply.blocks import Block
from baton.services.gateway.reply.parser import ReplyParser
from baton.services.gateway.request import Chat, Delta
from baton.services.gateway.run import Run

FinishReason = Literal["stop", "length", "abort", "tool_calls"]


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: LazyArray[TokenLogprob]


class FunctionCall(Struct):
    name: str
    arguments: str


class ToolCall(Struct):
    id: str
    type: Literal["function"]
    function: FunctionCall


class ChatMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET  # the same: clients look for one name or the other
    tool_calls: list[ToolCall] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason
    token_ids: list[int] | UnsetType = UNSET
    routed_experts: str | UnsetType = UNSET


class ChatCompletion(Envelope[ChatChoice]):
    object: Literal["chat.completion"]
    usage: Usage
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class DeltaFunctionCall(Struct, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str


class DeltaToolCall(Struct, kw_only=True):
    """More of a call's arguments. Only a call's first delta has its id, type and name."""

    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: DeltaFunctionCall
    index: int


class DeltaMessage(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[DeltaToolCall] | UnsetType = UNSET


class ChunkChoice(Struct):
    index: int
    delta: DeltaMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    token_ids: list[int] | UnsetType = UNSET


class ChatChunk(Envelope[ChunkChoice]):
    object: Literal["chat.completion.chunk"]
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


CHAT_EVENTS = (ChatChunk, ErrorResponse, DONE)


class ChatFormatter(OpenAIFormatter):
    """Formats a chat completion, whole or as a stream.

    A whole choice is read as a stream of one delta, so that the two cannot disagree.
    """

    ID_PREFIX = "chatcmpl"

    def __init__(self, run: Run, body: SharedFields) -> None:
        super().__init__(run, body)
        config = run.prompts[0].parser_config
        self._is_plain = not (config.reasoning_format or config.tool_format)
        self._parsers: dict[int, ReplyParser] = {}  # by choice
        self._started_calls: set[str] = set()

    def _response(self, choices: list[Delta], usage: Usage) -> ChatCompletion:
        made = lazy_choices(self._whole_choice, choices)
        response = ChatCompletion(self._id, "chat.completion", *self._metadata(), made, usage)
        response.prompt_token_ids, response.prompt_logprobs = self._prompt_details(0)
        return response

    def _chunk(self, delta: Delta | None) -> ChatChunk:
        choices = [self._chunk_choice(delta)] if delta else []
        chunk = ChatChunk(self._id, "chat.completion.chunk", *self._metadata(), choices)
        if delta and delta.position == delta.choice == 0:
            chunk.prompt_token_ids, chunk.prompt_logprobs = self._prompt_details(0)
        return chunk

    def _whole_choice(self, delta: Delta) -> ChatChoice:
        choice = self._chunk_choice(delta)
        parsed, finish = choice.delta, choice.finish_reason
        assert parsed.content is not UNSET
        assert finish is not None
        message = ChatMessage("assistant", parsed.content, parsed.reasoning, parsed.reasoning)
        if self._parsers and (calls := self._parsers[delta.choice].calls):
            message.tool_calls = [
                ToolCall(call.call_id, "function", FunctionCall(call.name, call.text))
                for call in calls
            ]
        experts = self._routed_experts(delta)
        return ChatChoice(choice.index, message, choice.logprobs, finish, choice.token_ids, experts)

    def _chunk_choice(self, delta: Delta) -> ChunkChoice:
        choice = ChunkChoice(delta.choice, DeltaMessage(UNSET, delta.text), None, delta.finish)
        if not self._is_plain:
            if (parser := self._parsers.get(delta.choice)) is None:
                parser = self._parsers[delta.choice] = self._run.new_parser(delta.choice)
            choice.delta = self._parse(parser, delta)
            if delta.finish == "stop" and parser.has_complete_call:
                choice.finish_reason = "tool_calls"
        # The role comes with the first token: benchmarks stop their clock at the first chunk.
        if delta.position == 0:
            message = choice.delta
            message.role = "assistant"
            if echoed := self._echoed():
                message.content = echoed + (message.content or "")
            elif message.content is UNSET:
                message.content = None
        if self._run.request.logprobs is not None:
            choice.logprobs = ChatLogprobs(lazy_map(self._logprob, delta.tokens, delta.logprobs))
        if self._body.return_token_ids:
            choice.token_ids = delta.tokens
        return choice

    def _echoed(self) -> str:
        """With `echo`, the text of the assistant's message that the reply continues."""
        (chat,) = self._run.request.prompts
        assert isinstance(chat, Chat)
        last = chat.messages[-1]
        return str(last["content"]) if self._body.echo and last["role"] == "assistant" else ""

    def _parse(self, parser: ReplyParser, delta: Delta) -> DeltaMessage:
        message, calls = DeltaMessage(), []
        for block, text in parser.push(delta.text, delta.finish):
            if block.kind == "text":
                message.content = (message.content or "") + text
            elif block.kind == "reasoning":
                message.reasoning = message.reasoning_content = (message.reasoning or "") + text
            elif self._body.stream:
                calls.append(self._call_delta(parser.calls.index(block), block, text))
        message.tool_calls = calls or UNSET
        if delta.finish and not parser.calls:
            message.content = message.content or ""
        return message

    def _call_delta(self, index: int, block: Block, arguments: str) -> DeltaToolCall:
        call = DeltaToolCall(function=DeltaFunctionCall(arguments=arguments), index=index)
        if block.call_id not in self._started_calls:
            self._started_calls.add(block.call_id)
            call.id, call.type, call.function.name = block.call_id, "function", block.name
        return call

    def _logprob(self, token: int, logprob: Logprob) -> TokenLogprob:
        text, data = self._token_text, self._run.tokenizer.token_bytes
        top = [
            TopLogprob(text(other), value, list(data(other)))
            for other, value in zip(logprob.top_ids, logprob.top_values, strict=False)
        ]
        return TokenLogprob(text(token), logprob.value, list(data(token)), top)
