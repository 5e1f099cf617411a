"""The grammar of a tool's arguments, from its JSON schema, in the syntax of a format.

llguidance compiles schemas only to JSON. So other syntaxes get rules for a schema's structure here,
and a value with any further constraint is left to llguidance, in JSON, which every syntax reads.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from baton.services.gateway.prompt.grammar.rules import (
    ANY,
    WHITESPACE,
    GrammarError,
    Rules,
    either,
    json_grammar,
    quote,
)
from baton.services.gateway.reply.calls import schemas
from baton.services.gateway.reply.formats.base import JSON, PYTHON, Literals, Tags
from baton.services.gateway.request import NO_PARAMETERS, Json

_SPACE = f"/{WHITESPACE}/?"
_COMMA = f'"," {_SPACE}'
_KEY = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/"
_PYTHON_STRING = r"""/Q([^Q\\\x00-\x08\x0b-\x1f]|\\(['"\\bfnrt]|(x|u00)[0-9a-fA-F]{2}))*Q/"""
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}


@dataclass
class ArgumentRules:
    """Writes the rules for one tool. What they cannot enforce is left to `validation.py`."""

    rules: Rules
    schema: Json
    is_strict: bool
    _values: dict[tuple[int, Literals], str] = field(default_factory=dict)  # by the schema's id

    def arguments(self, syntax: Literals | Tags, follower: str) -> str:
        """Matches all arguments of a call. `follower` is the word after them."""
        root = self._root()
        if syntax == JSON:
            return self._json(root)
        is_alias = "$ref" in root and "properties" not in root
        shapes = schemas.alternatives({"$ref": root["$ref"]} if is_alias else root, self.schema)
        if not shapes or len(shapes) > 1 or not _is_plain_object(shape := shapes[0]):
            shape = {"properties": schemas.properties_of(self.schema)}
        if isinstance(syntax, Literals):
            return self._object(shape, syntax, is_call=True)
        members = [
            self.rules.rule(self._tagged(key, schema, syntax, follower)) + repeat
            for key, schema, repeat in _fields(shape)
        ]
        return " ".join(members)

    def as_object(self, name: str, key: str) -> str:
        """Matches the whole call `{"name": name, key: {…}}`, as one JSON schema."""
        properties = {"name": {"const": name}, key: self._root()}
        closed = {"required": list(properties), "additionalProperties": False}
        return self._inner_json({"type": "object", "properties": properties} | closed)

    def _root(self) -> Json:
        root = self.schema | {"type": "object"}
        return root | {"additionalProperties": False} if root == NO_PARAMETERS else root

    def _tagged(self, key: str | None, schema: Any, tags: Tags, follower: str) -> str:
        before, _, after = tags.argument.partition("{value}")
        rules = self.rules
        fields = {"{key}": _KEY if key is None else quote(key), "{is_string}": '("true" | "false")'}
        members = schemas.alternatives(schema, self.schema) or []
        opener = rules.phrase(before.removesuffix(tags.padding), fields)
        padding = quote(tags.padding) if tags.padding else ""
        if schemas.needs_quotes(schema, self.schema):
            value = f"{padding} {self._inner_json(schema)} {padding} {rules.word(tags.closer)}"
        elif {"type": "string"} in members:
            # As for the parser, a closing tag is part of the text unless the call goes on.
            text = rules.without(tags.closer)
            more = rules.not_starting(text, [tags.opener[0], follower])
            more = rules.through(rules.lexeme(rf"{more} & ~(/\s/ {ANY})"), tags.closer)
            value = rf"{rules.through(text, tags.closer)} (/\s+/? {more})*"
        elif any(map(schemas.is_plain_string, members)):
            text = either(
                _raw(each) if schemas.is_plain_string(each) else "/null|None/" for each in members
            )
            text = rules.lexeme(f"{padding} ({text} & {rules.without(tags.closer)}) {padding}")
            value = rules.through(text, tags.closer)
        else:
            value = f"{padding} {self._value(schema, PYTHON)} {padding} {rules.word(tags.closer)}"
        return f"{opener} {value} {rules.phrase(after.partition(tags.closer)[2])}"

    def _value(self, schema: Any, notation: Literals) -> str:
        # The rule is named before it is written, since a schema may refer to itself.
        if (key := (id(schema), notation)) not in self._values:
            name = self._values[key] = self.rules.new_name()
            if members := schemas.alternatives(schema, self.schema):
                self.rules.define(name, either(self._member(each, notation) for each in members))
            else:
                self.rules.define(name, self._inner_json(schema))
        return self._values[key]

    def _member(self, member: Json, notation: Literals) -> str:
        rules, kind = self.rules, member.get("type")
        if notation.quote and schemas.is_plain_string(member):
            text = rules.lexeme(f"{_raw(member)} & {rules.without(notation.quote)}")
            return f"{rules.word(notation.quote)} {rules.through(text, notation.quote)}"
        if "const" in member or kind in ("null", "boolean"):
            values = [True, False] if kind == "boolean" else [member.get("const")]
            spellings = [json.dumps(value, ensure_ascii=False) for value in values]
            spellings += [repr(value) for value in values if notation.is_python or value is None]
            return either(map(quote, spellings))
        if member == {"type": "string"}:
            return either(_PYTHON_STRING.replace("Q", mark) for mark in "\"'")
        if kind == "object" and _is_plain_object(member):
            return self._object(member, notation, is_call=False)
        if kind == "array" and _is_plain_array(member):
            item = self._value(member.get("items", True), notation)
            least, most = member.get("minItems", 0), member.get("maxItems")
            count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
            more = "" if most == 1 else f"({_COMMA} {item}){count}"
            return f'"[" ({_SPACE} {item} {more} {_SPACE}){"" if least else "?"} "]"'
        return self._inner_json(member)

    def _object(self, shape: Json, notation: Literals, *, is_call: bool) -> str:
        rules, are_keywords = self.rules, is_call and notation.is_python
        opener, closer = map(quote, notation.brackets if is_call else "{}")
        fields = _fields(shape)
        if notation.quote:  # Gemma's template sorts the keys, so that is what it has learnt
            fields.sort(key=lambda each: (each[0] or "").lower())
        # `first` matches the members from this one on, and `rest` does so after an earlier one.
        first, rest, may_be_empty = "", "", True
        for key, schema, repeat in reversed(fields):
            if notation.quote or are_keywords:
                name = _KEY if key is None else quote(key)
            elif key is None:
                name = self._member({"type": "string"}, notation)
            else:
                name = self._member({"const": key}, notation)
            assign = '"="' if are_keywords else f'":" {_SPACE}'
            member = rules.rule(f"{name} {assign} {self._value(schema, notation)}")
            later = rules.rule(f"({_COMMA} {member}){repeat} {rest}")
            own = f"{member} {later if repeat == '*' else rest}"
            first, rest = rules.rule(f"{own} | {first}" if repeat and first else own), later
            may_be_empty &= bool(repeat)
        inside = f"({_SPACE} {first} {_SPACE}){'?' if may_be_empty else ''}" if first else ""
        return f"{opener} {inside} {closer}"

    def _json(self, schema: Any) -> str:
        if isinstance(schema, bool):
            schema = {} if schema else {"not": {}}
        if not isinstance(schema, dict):
            raise GrammarError("a schema must be an object")
        return self.rules.part("json", json_grammar(schema, lenient=not self.is_strict))

    def _inner_json(self, schema: Any) -> str:
        """Matches a part of the tool's schema as JSON. Its references still lead into the whole."""
        if isinstance(schema, dict) and '"$ref": "#' in json.dumps(schema):
            root = {key: value for key, value in self.schema.items() if key != "$id"}
            text = json.dumps(schema | {"$defs": {"root": root}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._json(schema)


def _is_plain_array(shape: Json) -> bool:
    limits = [shape.get("minItems", 0), shape.get("maxItems", 1)]
    return (
        shape.keys() <= _ARRAY_KEYWORDS
        and isinstance(shape.get("items", {}), dict)
        and all(type(limit) is int for limit in limits)
        and limits[1] > 0
    )


def _is_plain_object(shape: Json) -> bool:
    required = shape.get("required", [])
    return (
        shape.get("type") == "object"
        and shape.keys() <= _OBJECT_KEYWORDS
        and isinstance(shape.get("properties", {}), dict)
        and isinstance(required, list)
        and all(isinstance(key, str) for key in required)
    )


def _fields(shape: Json) -> list[tuple[str | None, Any, str]]:
    """Each key of an object with its schema and a quantifier. None stands for any key.

    An object that declares keys gets no others.
    """
    others, required = shape.get("additionalProperties", True), set(shape.get("required", []))
    declared = shape.get("properties", {})
    named = declared | dict.fromkeys(sorted(required - declared.keys()), others)
    if not named and others is not False:
        return [(None, others, "*")]
    return [
        (key, schema, "" if key in required else "?")
        for key, schema in named.items()
        if schema is not False or key in required
    ]


def _raw(member: Json) -> str:
    """Matches a plain string without its quotes, inside a lexeme."""
    if "const" in member:
        return quote(member["const"])
    return f"/(?s:.{{{member.get('minLength', 0)},{member.get('maxLength', '')}}})/"
