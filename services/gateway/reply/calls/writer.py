"""Writes calls as a model would, for chat templates that have no place for earlier ones."""

import json
from collections.abc import Sequence
from typing import Any

from baton.services.gateway.reply.formats.base import Layout, Literals, Tags, pieces_of
from baton.services.gateway.request import Json


def write_calls(layout: Layout, calls: Sequence[tuple[str, Json]]) -> str:
    """The text of `calls`, each a name with its arguments. A format's usual layout is its first."""
    texts = []
    for index, (name, arguments) in enumerate(calls):
        fields = {
            "{name}": name,
            "{id}": str(index),
            "{object}": _json({"name": name, layout.arguments_key: arguments}),
            "{arguments}": _arguments(layout.syntax, arguments),
        }
        texts.append(_filled(layout.call, fields))
    return layout.opening + layout.separator.join(texts) + layout.closing


def _filled(text: str, fields: dict[str, str]) -> str:
    return "".join(fields.get(piece, piece) for piece in pieces_of(text))


def _arguments(syntax: Literals | Tags, arguments: Json) -> str:
    if isinstance(syntax, Tags):
        return "".join(_tagged(syntax, key, value) for key, value in arguments.items())
    if syntax.is_python:
        return f"({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
    return _with_quote(arguments, syntax.quote) if syntax.quote else _json(arguments)


def _tagged(tags: Tags, key: str, value: Any) -> str:
    is_string = isinstance(value, str)
    text = value if is_string else _json(value)
    return _filled(tags.argument, {"{key}": key, "{is_string}": _json(is_string), "{value}": text})


def _with_quote(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{key}:{_with_quote(value[key], quote)}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_with_quote(each, quote) for each in value) + "]"
    return quote + value + quote if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
