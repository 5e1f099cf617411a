"""/v1/chat/completions."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton.proto.sampling import Logprob
from baton.services.gateway.bodies import convert
from baton.services.gateway.detokenizer import REPLACEMENT
from baton.services.gateway.errors import bad_field
from baton.services.gateway.openai.fields import (
    UNSUPPORTED,
    SharedFields,
    TopCount,
    Unsupported,
    refuse_unsupported,
)
from baton.services.gateway.openai.wording import Json, OpenAIFormat
from baton.services.gateway.request import Chat, Delta, TextRequest
from baton.services.gateway.tokenizer import Message

MAX_MESSAGES = 8192

_UNSUPPORTED: Unsupported = {
    **UNSUPPORTED,
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "audio": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "web_search_options": (),
}


class _Part(Struct):
    type: str
    text: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None


class ChatBody(SharedFields, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0


def parse_chat(fields: dict[str, Any]) -> tuple[ChatBody, TextRequest]:
    refuse_unsupported(fields, _UNSUPPORTED)
    body = convert(fields, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise bad_field("top_logprobs", "needs `logprobs: true`")
    messages = [_message(f"messages[{i}]", message) for i, message in enumerate(body.messages)]
    return body, TextRequest(
        prompts=[Chat(messages)],
        sampling=body,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
    )


def _message(path: str, message: _Message) -> Message:
    for name in ("tool_calls", "function_call", "audio"):
        if getattr(message, name):
            raise bad_field(f"{path}.{name}", "is not supported")
    content = message.content or ""
    if not isinstance(content, str):
        content = "\n".join(_text(f"{path}.content[{i}]", part) for i, part in enumerate(content))
    named = {} if message.name is None else {"name": message.name}
    return {"role": message.role, "content": content, **named}


def _text(path: str, part: _Part) -> str:
    if part.type != "text":
        raise bad_field(f"{path}.type", f"{part.type[:40]!r} is not supported, only 'text'")
    if part.text is None:
        raise bad_field(f"{path}.text", "is required")
    return part.text


class ChatFormat(OpenAIFormat):
    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def _add_choice(self, answer: Json, delta: Delta) -> None:
        # The role comes with the first token: benchmarks stop their clock at the first chunk.
        message = {"content": delta.text}
        if delta.position == 0:
            message = {"role": "assistant", **message}
            if delta.choice == 0:
                answer |= self._prompt_fields(0)
        choice: Json = {
            "index": delta.choice,
            "delta" if self._body.stream else "message": message,
            "logprobs": None,
            "finish_reason": delta.finish,
        }
        if self._run.request.logprobs is not None:
            choice["logprobs"] = {"content": list(map(self._entry, delta.tokens, delta.logprobs))}
        if self._body.return_token_ids:
            choice["token_ids"] = delta.tokens
        answer["choices"].append(choice)

    def _entry(self, token: int, logprob: Logprob) -> Json:
        top = list(map(self._scored, logprob.top_ids, logprob.top_values))
        return self._scored(token, logprob.value) | {"top_logprobs": top}

    def _scored(self, token: int, value: float) -> Json:
        text = self._token_text(token)
        data = None if REPLACEMENT in text else list(text.encode())
        return {"token": text, "logprob": value, "bytes": data}
