"""/v1/chat/completions."""

from collections import defaultdict
from typing import Annotated, Literal

from msgspec import Struct

from baton.proto.sampling import Logprob
from baton.services.gateway.api.messages import (
    FEW_TOOLS,
    SOME_MESSAGES,
    Function,
    TextPart,
    ToolMode,
    ToolName,
    effort_variables,
    offer,
    text_of,
    tool_call,
    tool_result,
)
from baton.services.gateway.api.openai.fields import SharedFields, shared_options
from baton.services.gateway.api.openai.formatter import OpenAIFormat
from baton.services.gateway.errors import bad_field
from baton.services.gateway.http.bodies import Unsupported, convert, refuse_unsupported
from baton.services.gateway.http.lazy_json import lazy_map
from baton.services.gateway.pipeline import Run
from baton.services.gateway.reply.parser import Reply
from baton.services.gateway.request import Chat, Delta, Json, Positive, TextRequest, TopCount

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
    content: str | list[TextPart] | None = None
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


class ChatFields(Struct, kw_only=True):
    """The fields that decide the prompt."""

    messages: Annotated[list[Message], SOME_MESSAGES]
    tools: Annotated[list[Tool], FEW_TOOLS] = []
    tool_choice: ToolMode | NamedTool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}


class ChatBody(SharedFields, kw_only=True):
    """The fields that decide the answer."""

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
    named = None if isinstance(choice, str) else choice.function.name
    mode: ToolMode = choice if isinstance(choice, str) else "required"
    return Chat(
        messages=[_message(f"messages[{i}]", each) for i, each in enumerate(body.messages)],
        add_generation_prompt=body.add_generation_prompt is not False
        and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
        variables=effort_variables(body.reasoning_effort) | body.chat_template_kwargs,
        **offer(functions, mode, named, body.parallel_tool_calls),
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


class ChatFormat(OpenAIFormat):
    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, run: Run, body: SharedFields) -> None:
        super().__init__(run, body)
        rules = run.prompts[0].rules
        self._replies: dict[int, Reply] | None = None
        if rules.markers:
            self._replies = defaultdict(lambda: Reply(rules))
        self._calls_begun: set[str] = set()

    def _add_choice(self, answer: Json, delta: Delta) -> None:
        message: Json = {"content": delta.text}
        finish: str | None = delta.finish
        if self._replies is not None:
            reply = self._replies[delta.choice]
            message = self._parsed(reply, delta)
            finish = "tool_calls" if finish == "stop" and reply.called else finish
        # The role comes with the first token: benchmarks stop their clock at the first chunk.
        if delta.position == 0:
            message = {"role": "assistant", "content": None, **message}
            if echoed := self._echoed():
                message["content"] = echoed + (message["content"] or "")
            if delta.choice == 0:
                answer |= self._prompt_fields(0)
        choice: Json = {
            "index": delta.choice,
            "delta" if self._body.stream else "message": message,
            "logprobs": None,
            "finish_reason": finish,
        }
        if self._run.request.logprobs is not None:
            choice["logprobs"] = {"content": lazy_map(self._entry, delta.tokens, delta.logprobs)}
        if self._body.return_token_ids:
            choice["token_ids"] = delta.tokens
        answer["choices"].append(choice)

    def _echoed(self) -> str:
        (chat,) = self._run.request.prompts
        assert isinstance(chat, Chat)
        last = chat.messages[-1]
        return str(last["content"]) if self._body.echo and last["role"] == "assistant" else ""

    def _parsed(self, reply: Reply, delta: Delta) -> Json:
        message: Json = {}
        for block, text in reply.push(delta.text, last=delta.finish is not None):
            if block.kind == "text":
                message["content"] = message.get("content", "") + text
            elif block.kind == "reasoning":  # clients look for one name or the other
                message["reasoning"] = message["reasoning_content"] = text
            else:
                call: Json = {"function": {"arguments": text}}
                if block.call_id not in self._calls_begun:
                    self._calls_begun.add(block.call_id)
                    function = {"name": block.name, "arguments": text}
                    call = {"id": block.call_id, "type": "function", "function": function}
                if self._body.stream:
                    call["index"] = reply.calls.index(block)
                message.setdefault("tool_calls", []).append(call)
        if delta.finish and not reply.calls:
            message.setdefault("content", "")
        return message

    def _entry(self, token: int, logprob: Logprob) -> Json:
        top = list(map(self._scored, logprob.top_ids, logprob.top_values))
        return self._scored(token, logprob.value) | {"top_logprobs": top}

    def _scored(self, token: int, value: float) -> Json:
        data = list(self._run.pipeline.tokenizer.token_bytes(token))
        return {"token": self._token_text(token), "logprob": value, "bytes": data}
