"""The request fields for structured output, each of which becomes an `OutputConstraint`."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from baton.services.gateway.errors import bad_field
from baton.services.gateway.request import Json, OutputConstraint

Schema = Json | str | bool  # a string holds the schema's JSON
Choices = Annotated[list[str], Meta(min_length=1)]


class NamedSchema(Struct):
    schema: Schema | None = None


class ResponseFormat(Struct):
    """OpenAI's `response_format` and `text.format`, Anthropic's `format`, and TGI's `grammar`."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    schema: Schema | None = None
    value: Schema | None = None

    def constraint(self, field: str) -> OutputConstraint | None:
        if self.type == "text":
            return None
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise bad_field(f"{field}.value", "must be a string")
            return OutputConstraint(field, "regex", self.value)
        value: Any = self.value
        if self.type == "json_schema" and isinstance(value, dict) and "schema" in value:
            value = value["schema"]  # TGI wraps it as OpenAI does
        given = (self.json_schema.schema if self.json_schema else None, self.schema, value)
        schema = next((each for each in given if each is not None), None)
        if schema is None and self.type != "json_object":
            raise bad_field(field, f"has no schema, which the type {self.type!r} needs")
        return json_constraint(field, {"type": "object"} if schema is None else schema)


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

    def constraint(self, field: str, other: OutputConstraint | None) -> OutputConstraint:
        """The constraint of this field. If it has only options, they apply to `other`."""
        if self.disable_additional_properties:
            problem = "is not supported; put `additionalProperties: false` in the schema"
            raise bad_field(f"{field}.disable_additional_properties", problem)
        constraint = single_constraint(
            other,
            *_constraints(f"{field}.", self.json, self.regex, self.choice, self.grammar),
            json_constraint(f"{field}.json_object", {"type": "object"})
            if self.json_object
            else None,
        )
        if constraint is None:
            raise bad_field(field, "needs `json`, `json_object`, `regex`, `choice` or `grammar`")
        constraint.whitespace = "" if self.disable_any_whitespace else self.whitespace_pattern
        return constraint


class StructuredOutputFields(Struct, kw_only=True):
    """OpenAI's and vLLM's fields for structured output."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def constraint(self) -> OutputConstraint | None:
        guided = (self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar)
        constraint = single_constraint(
            self.response_format.constraint("response_format") if self.response_format else None,
            *_constraints("guided_", *guided),
        )
        if self.structured_outputs:
            constraint = self.structured_outputs.constraint("structured_outputs", constraint)
        if constraint and self.guided_whitespace_pattern is not None:
            constraint.whitespace = self.guided_whitespace_pattern
        return constraint


def single_constraint(*constraints: OutputConstraint | None) -> OutputConstraint | None:
    """The one constraint that is not None, if any. Raises a 400 if there are several."""
    given = [constraint for constraint in constraints if constraint]
    if len(given) > 1:
        raise bad_field(given[0].field, f"does not go with `{given[1].field}`")
    return given[0] if given else None


def json_constraint(field: str, schema: Schema) -> OutputConstraint:
    if isinstance(schema, str):
        try:
            schema = msgspec.json.decode(schema.removeprefix("\ufeff"))
        except msgspec.DecodeError as error:
            raise bad_field(field, f"the schema is not valid JSON: {error}") from error
    if schema is not True and not isinstance(schema, dict):
        raise bad_field(field, "the schema must be an object, or true")
    return OutputConstraint(field, "json", {} if schema is True else schema)


def _constraints(
    prefix: str, json: Schema | None, regex: str | None, choice: Choices | None, grammar: str | None
) -> list[OutputConstraint | None]:
    if grammar is not None:
        grammar = grammar.removeprefix("\ufeff").replace("\r\n", "\n")
    return [
        None if json is None else json_constraint(f"{prefix}json", json),
        None if regex is None else OutputConstraint(f"{prefix}regex", "regex", regex),
        None if choice is None else OutputConstraint(f"{prefix}choice", "choice", choice),
        None if grammar is None else OutputConstraint(f"{prefix}grammar", "grammar", grammar),
    ]
