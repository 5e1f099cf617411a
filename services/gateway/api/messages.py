"""Converts messages and tools from any protocol to the form that chat templates expect."""

import json
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.services.gateway.errors import bad_field
from baton.services.gateway.media_sources import MediaSource
from baton.services.gateway.reply.calls.literals import parse_arguments
from baton.services.gateway.request import NO_PARAMETERS, Json

MAX_MESSAGES = 8192
MAX_TOOLS = 512

ToolMode = Literal["auto", "none", "required"]
Detail = Literal["auto", "low", "high", "original"]
ToolName = Annotated[str, Meta(min_length=1, max_length=256)]
MESSAGES_LIMIT = Meta(min_length=1, max_length=MAX_MESSAGES)
TOOLS_LIMIT = Meta(max_length=MAX_TOOLS)

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_MEDIA_TYPES = ("image_url", "input_image", "image_embeds", "video_url", "video")
_SOUND_TYPES = ("input_audio", "audio_url")
_FILE_TYPES = ("image", "document", "input_image", "input_file")


class TextPart(Struct):
    type: str
    text: str | None = None


class MediaUrl(Struct):
    url: str
    detail: Detail | None = None


class InputAudio(Struct):
    data: str  # a file in base64, whose format is read from the file


class ContentPart(TextPart, omit_defaults=True):
    """A part in OpenAI's protocols, which may also hold media."""

    image_url: str | MediaUrl | None = None  # an object in chat, and a string in Responses
    detail: Detail | None = None
    input_audio: InputAudio | None = None
    audio_url: str | MediaUrl | None = None
    video_url: str | MediaUrl | None = None
    video: list[str] | None = None  # the URLs of frames
    image_embeds: str | Annotated[dict[str, str], Meta(min_length=1, max_length=8)] | None = None


class Function(Struct):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def as_tool(self) -> Json:
        return {
            "name": self.name,
            "description": self.description or "",
            "parameters": self.parameters or NO_PARAMETERS,
        }


def tool_fields(
    functions: Sequence[Function], mode: ToolMode, named: str | list[str] | None, parallel: bool
) -> Json:
    """The fields of a `Chat` that concern tools.

    `named` is the tool that must be called once, or a list of those that may be called.
    """
    allowed = None if named is None else frozenset([named] if isinstance(named, str) else named)
    if allowed and (unknown := allowed - {function.name for function in functions}):
        raise bad_field("tool_choice", f"{min(unknown)!r} is not among `tools`")
    if mode == "required" and not (functions if allowed is None else allowed):
        raise bad_field("tool_choice", "needs `tools`")
    return {
        "tools": [] if mode == "none" else [function.as_tool() for function in functions],
        "strict_tools": frozenset(function.name for function in functions if function.strict),
        "must_call": mode == "required",
        "allowed_tools": allowed,
        "parallel_calls": parallel and not isinstance(named, str),
    }


def text_of(path: str, content: str | Sequence[TextPart] | None) -> str:
    """The text of a message's content. `path` names the field in errors."""
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(text_of_part(f"{path}[{i}]", part) for i, part in enumerate(content))


def text_of_part(path: str, part: TextPart) -> str:
    if part.type in _MEDIA_TYPES + _SOUND_TYPES and isinstance(part, ContentPart):
        return _media_text(path, part)
    if part.type not in _TEXT_TYPES:
        raise bad_field(f"{path}.type", f"{part.type[:40]!r} is not supported")
    if part.text is None:
        raise bad_field(f"{path}.text", "is required")
    return part.text


def _media_text(path: str, part: ContentPart, fallback: str | None = None) -> str:
    """The source that a part names, as text that the pipeline finds and loads."""
    name = "image_url" if part.type == "input_image" else part.type
    if not (value := getattr(part, name)):
        raise bad_field(f"{path}.{name}", "is required")
    if isinstance(value, InputAudio):
        return MediaSource(path, "audio", [f"data:;base64,{value.data}"]).as_text()
    if name == "image_embeds":
        files = {name: value} if isinstance(value, str) else value
        return MediaSource(path, "image", embeddings=files, fallback=fallback).as_text()
    detail: str | None = part.detail
    if isinstance(value, MediaUrl):
        detail = value.detail or detail
        value = value.url
    urls = [value] if isinstance(value, str) else value
    return MediaSource(
        path, name.removesuffix("_url"), urls, detail or "auto", fallback=fallback
    ).as_text()


def text_of_result(path: str, content: str | Sequence[ContentPart]) -> str:
    """The text of a tool's result, with `unreadable` in place of what the model cannot read."""

    def text(path: str, part: ContentPart) -> str:
        if part.type == "input_image" and part.image_url:
            return _media_text(path, part, unreadable(part.type))
        return unreadable(part.type) if part.type in _FILE_TYPES else text_of_part(path, part)

    if isinstance(content, str):
        return content
    return "\n".join(text(f"{path}[{i}]", part) for i, part in enumerate(content))


def unreadable(kind: str) -> str:
    """Tells the model of media that one of its calls returned.

    A refusal would end the agent's session, which sends that result again with every request.
    """
    return f"[The tool's {kind.removeprefix('input_')} is left out: you can read only text.]"


def tool_definitions(functions: Sequence[Function]) -> str:
    """Describes tools at the point where a conversation loads them."""
    lines = (json.dumps(function.as_tool(), ensure_ascii=False) for function in functions)
    return "\n".join(["You can now call these tools too:", *lines])


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """A call with its arguments parsed: templates write them as JSON, and would quote a string."""
    if isinstance(arguments, str) and (parsed := parse_arguments(arguments or "{}")) is not None:
        arguments = parsed
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(text: str, *, is_error: bool | None) -> str:
    """A tool's result as text. No template has a place for `is_error`, so the text says it."""
    return f"Error: {text}" if is_error else text


def joined(texts: Sequence[str]) -> str:
    return "\n".join(filter(None, texts))
