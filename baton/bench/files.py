"""Reads prompt files and traces. A bad record is reported by its place, before anything is sent."""

import gzip
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton.bench.settings import MAX_TOKENS
from baton.client import Message
from baton.proto.errors import SetupError

TRACE_BLOCK_TOKENS = 512

Record = TypeVar("Record")
Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]

_NOT_SPACE = re.compile(r"\S")
# Any other speaker is a model.
_SHAREGPT_ROLES = {"human": "user", "user": "user", "system": "system"}


class Prompt(Struct):
    messages: list[Message]
    max_tokens: Tokens | None = None


class _ShareGptTurn(Struct, rename={"speaker": "from"}):
    speaker: str
    value: str


class _ShareGpt(Struct):
    conversations: list[_ShareGptTurn]


class TracedRequest(Struct):
    timestamp: float  # ms
    input_length: Tokens
    output_length: Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: list[int]  # one for each block; equal ids stand for equal prefixes

    def __post_init__(self) -> None:
        if not math.isfinite(self.timestamp):
            raise ValueError("`timestamp` must be a finite number")
        if len(self.hash_ids) > math.ceil(self.input_length / TRACE_BLOCK_TOKENS):
            raise ValueError(f"more `hash_ids` than blocks of {TRACE_BLOCK_TOKENS} tokens")


def read_prompts(path: Path) -> list[Prompt]:
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind in (".jsonl", ".ndjson", ".json"):
        return _convert(path, _json_records(path), _prompt)
    if kind != ".txt":
        raise SetupError(f"{path}: --prompts reads .txt (a prompt a line), .jsonl and .json files")
    lines = enumerate(read_text(path).split("\n"), 1)
    return _convert(
        path, ((f"line {n}", line.strip()) for n, line in lines if line.strip()), _prompt
    )


def read_trace(path: Path) -> list[TracedRequest]:
    """The requests of a trace in Mooncake's format, in order of arrival."""
    requests = _convert(
        path, _json_records(path), lambda row: msgspec.convert(row, TracedRequest, strict=False)
    )
    return sorted(requests, key=lambda request: request.timestamp)


def read_text(path: Path) -> str:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read()
    except UnicodeError:
        text = "\0"
    except (OSError, EOFError, zlib.error) as error:
        raise SetupError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from error
    if "\0" in text:  # UTF-16 without a byte-order mark decodes, into these
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each JSON value of a file, or each item of an array, with its place for errors."""
    text, decoder = read_text(path), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path}, from line {line}: not JSON: {error}") from error
        if isinstance(value, list):
            yield from ((f"line {line}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _convert(
    path: Path, records: Iterator[tuple[str, Any]], convert: Callable[[Any], Record | None]
) -> list[Record]:
    """Converts each record, leaving out those that give None. An error names the record's place."""
    converted = []
    for place, record in records:
        try:
            if (item := convert(record)) is not None:
                converted.append(item)
        except ValueError as error:
            raise SetupError(f"{path}, {place}: {error}") from error
    if not converted:
        raise SetupError(f"{path} is empty")
    return converted


def _prompt(record: Any) -> Prompt | None:
    fields = record if isinstance(record, dict) else {"prompt": record}
    if isinstance(fields.get("body"), dict):  # a line of an OpenAI batch
        fields = fields["body"]
    if not (messages := fields.get("messages")):
        if fields.get("conversations") is not None:
            return _sharegpt_prompt(msgspec.convert(fields, _ShareGpt))
        texts = (fields.get(name) for name in ("prompt", "question", "text"))
        if not isinstance(text := next(filter(None, texts), None), str):
            raise ValueError(
                "expected `messages`, `conversations`, or a text in `prompt`, `question` or `text`"
            )
        messages = [{"role": "user", "content": text}]
    limit = fields.get("max_completion_tokens") or fields.get("max_tokens")
    prompt = msgspec.convert({"messages": messages, "max_tokens": limit}, Prompt, strict=False)
    # Data sets end a conversation with the answer, which here the server is to give.
    if prompt.messages[-1].get("role") == "assistant" and len(prompt.messages) > 1:
        prompt.messages.pop()
    return prompt


def _sharegpt_prompt(record: _ShareGpt) -> Prompt | None:
    """A ShareGPT conversation up to its last question, or None if it has no question.

    That data set cuts long conversations anywhere, so some begin with an answer.
    """
    messages: list[Message] = []
    end = 0  # of the last question
    for turn in record.conversations:
        role = _SHAREGPT_ROLES.get(turn.speaker, "assistant")
        if end or role != "assistant":
            messages.append({"role": role, "content": turn.value})
        if role == "user":
            end = len(messages)
    return Prompt(messages[:end]) if end else None
