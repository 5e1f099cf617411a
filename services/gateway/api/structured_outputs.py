"""The ways in which clients ask for a shape of output."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from baton.services.gateway.errors import bad_field
from baton.services.gateway.request import Json, Shape

Schema = Json | str | bool  # a string holds the schema's JSON
Choices = Annotated[list[str], Meta(min_length=1)]


class NamedSchema(Struct):
    schema: Schema | None = None


class Format(Struct):
    """OpenAI's `response_format` and `text.format`, Anthropic's `format`, and TGI's `grammar`."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    schema: Schema | None = None
    value: Schema | None = None

    def shape(self, field: str) -> Shape | None:
        if self.type == "text":
            return None
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise bad_field(f"{field}.value", "must be a string")
            return Shape(field, "regex", self.value)
        value: Any = self.value
        if self.type == "json_schema" and isinstance(value, dict) and "schema" in value:
            value = value["schema"]  # TGI wraps it as OpenAI does
        given = (self.json_schema.schema if self.json_schema else None, self.schema, value)
        schema = next((each for each in given if each is not None), None)
        if schema is None and self.type != "json_object":
            raise bad_field(field, f"has no schema, which the type {self.type!r} needs")
        return json_shape(field, {"type": "object"} if schema is None else schema)


class StructuredOutputs(Struct):
    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    structural_tag: None = None

    def shape(self, field: str, other: Shape | None) -> Shape:
        """It may hold only options, for a shape that another field asks for."""
        if self.disable_additional_properties:
            problem = "is not supported; put `additionalProperties: false` in the schema"
            raise bad_field(f"{field}.disable_additional_properties", problem)
        shape = one_shape(
            other,
            *_shapes(f"{field}.", self.json, self.regex, self.choice, self.grammar),
            json_shape(f"{field}.json_object", {"type": "object"}) if self.json_object else None,
        )
        if shape is None:
            raise bad_field(field, "needs `json`, `json_object`, `regex`, `choice` or `grammar`")
        shape.whitespace = "" if self.disable_any_whitespace else self.whitespace_pattern
        return shape


class ShapeFields(Struct, kw_only=True):
    """Those of completions and chats."""

    response_format: Format | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def shape(self) -> Shape | None:
        guided = (self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar)
        shape = one_shape(
            self.response_format.shape("response_format") if self.response_format else None,
            *_shapes("guided_", *guided),
        )
        if self.structured_outputs:
            shape = self.structured_outputs.shape("structured_outputs", shape)
        if shape and self.guided_whitespace_pattern is not None:
            shape.whitespace = self.guided_whitespace_pattern
        return shape


def one_shape(*shapes: Shape | None) -> Shape | None:
    given = [shape for shape in shapes if shape]
    if len(given) > 1:
        raise bad_field(given[0].field, f"does not go with `{given[1].field}`")
    return given[0] if given else None


def json_shape(field: str, schema: Schema) -> Shape:
    if isinstance(schema, str):
        try:
            schema = msgspec.json.decode(schema.removeprefix("\ufeff"))
        except msgspec.DecodeError as error:
            raise bad_field(field, f"the schema is not valid JSON: {error}") from error
    if schema is not True and not isinstance(schema, dict):
        raise bad_field(field, "the schema must be an object, or true")
    return Shape(field, "json", {} if schema is True else schema)


def _shapes(
    prefix: str, json: Schema | None, regex: str | None, choice: Choices | None, grammar: str | None
) -> list[Shape | None]:
    if grammar is not None:
        grammar = grammar.removeprefix("\ufeff").replace("\r\n", "\n")
    return [
        None if json is None else json_shape(f"{prefix}json", json),
        None if regex is None else Shape(f"{prefix}regex", "regex", regex),
        None if choice is None else Shape(f"{prefix}choice", "choice", choice),
        None if grammar is None else Shape(f"{prefix}grammar", "grammar", grammar),
    ]
