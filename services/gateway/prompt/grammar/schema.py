"""Widens a JSON schema until llguidance can compile it.

The wider schema steers the model as closely as a grammar can. `validation.py` then holds the
finished value to the schema as the client wrote it.
"""

import json
import re
from typing import Any

from llguidance import LLMatcher

Schema = dict[str, Any]

_OPTIONS = "x-guidance"
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_VALUES = ("const", "enum", "default", "examples", _OPTIONS)  # data, although it may look alike
# One piece of a regular expression: an escape, a class, the start of a lookaround, or a character.
_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|(?P<look>\(\?<?[=!])|.", re.DOTALL)
_REGEX_SYNTAX = re.compile(r"[\\^$.*+?()\[\]{}|]")
# llguidance counts a repeated key twice, and skips what draft 7 says about a string's content.
_HALF_ENFORCED = re.compile(r'"(minProperties|contentEncoding|contentMediaType)":')
_KEY_FORMATS = {
    "date": "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$",
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}


def compilable(schema: Schema) -> tuple[Schema, bool]:
    """A form of `schema` for llguidance, and True if its grammar allows only valid values."""
    options = schema.get(_OPTIONS, {})
    if _compiles(exact := schema | {_OPTIONS: options | {"lenient": False}}):
        return exact, not _HALF_ENFORCED.search(json.dumps(schema))
    # In lenient mode llguidance skips unknown formats and keywords, and reads `oneOf` as `anyOf`.
    lenient = schema | {_OPTIONS: options | {"lenient": True}}
    widened = _widened(lenient, lenient)
    return widened if _compiles(widened) or not _compiles(lenient) else lenient, False


def _compiles(schema: Any) -> bool:
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    return not LLMatcher.validate_grammar_with_warnings(grammar)[0]


def _widened(node: Any, root: Schema) -> Any:
    """Rewrites what lenient mode would refuse, or would skip although a grammar can follow it."""
    if isinstance(node, list):
        return [_widened(each, root) for each in node]
    if not isinstance(node, dict):
        return node
    if node is not root and node.get("not") in ({}, True):  # zod's `never` and `undefined`
        return False
    result: Schema = {}
    for key, value in node.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            result[key] = {name: _widened(each, root) for name, each in value.items()}
        elif key == "pattern" and isinstance(value, str):
            if pattern := _widened_pattern(value):
                result[key] = pattern
        # pydantic's `discriminator` only annotates, but llguidance takes it for a constraint,
        # which it cannot apply to a recursive union.
        elif key != "discriminator":
            result[key] = value if key in _VALUES else _widened(value, root)
    is_mapping = not (node.get("properties") or node.get("patternProperties"))
    if is_mapping and (pattern := _key_pattern(node.get("propertyNames"), root)):
        result["patternProperties"] = {pattern: result.get("additionalProperties", True)}
        result["additionalProperties"] = False
    return result


def _widened_pattern(pattern: str) -> str | None:
    """`pattern` without lookarounds and word boundaries, or None if it still does not compile."""
    kept, depth = [], 0  # `depth` counts the open groups from a lookaround's own on
    for piece in _REGEX_PIECE.finditer(pattern):
        if piece["look"] or depth:
            depth += bool(piece["look"] or piece[0] == "(") - (piece[0] == ")")
        elif piece[0] not in (r"\b", r"\B"):
            kept.append(piece[0])
    return "".join(kept) if _compiles({"pattern": "".join(kept)}) else None


def _key_pattern(names: Any, root: Schema) -> str | None:
    """A pattern for the keys that the schema `names`, of `propertyNames`, allows."""
    if isinstance(names, dict) and str(names.get("$ref")).startswith("#/"):
        steps, names = names["$ref"].split("/")[1:], root
        for step in steps:
            names = names.get(step) if isinstance(names, dict) else None
    match names:
        case {"const": str(key)}:
            return _key_pattern({"enum": [key]}, root)
        case {"enum": list(keys)}:
            quoted = (_REGEX_SYNTAX.sub(r"\\\g<0>", key) for key in keys if isinstance(key, str))
            return f"^({'|'.join(quoted)})$"
        case {"pattern": str(pattern)}:
            return _widened_pattern(pattern)
        case {"format": str(name)} if name in _KEY_FORMATS:
            return _KEY_FORMATS[name]
        case {"minLength": int()} | {"maxLength": int()}:
            return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None
