"""Derives the OpenAPI page from the msgspec structs of requests and responses."""

from collections.abc import Callable
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response

from baton.services.gateway.http.responses import json_response
from baton.services.gateway.request import Json

# The structs that the events of a stream may hold. A string stands for itself, as `[DONE]` does.
EventTypes = tuple[type | str, ...]


def response_docs(answer: object, *, events: EventTypes = ()) -> Json:
    """Arguments for a route's decorator that describe its response and its stream's events."""
    content = ({} if answer is None else _json(answer)) | (_stream(events) if events else {})
    return {"responses": {200: {"content": content}}}


def request_docs(*bodies: type | tuple[type, ...], answer: object, events: EventTypes = ()) -> Json:
    """Like `response_docs`, for a route whose request body is one of `bodies`.

    A tuple is one body whose fields are read by several structs.
    """
    schemas = [_joined(body if isinstance(body, tuple) else (body,)) for body in bodies]
    schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    body = {"required": True, "content": {"application/json": {"schema": schema}}}
    return {"openapi_extra": {"requestBody": body}} | response_docs(answer, events=events)


def form_docs(fields: type, *, answer: object, events: EventTypes = ()) -> Json:
    """Like `request_docs`, for a form that has `fields` and a `file`."""
    schema = _joined((fields,))
    schema["properties"]["file"] = {"type": "string", "format": "binary"}
    schema["required"].append("file")
    body = {"required": True, "content": {"multipart/form-data": {"schema": schema}}}
    return {"openapi_extra": {"requestBody": body}} | response_docs(answer, events=events)


def query_docs(fields: type, *, answer: object) -> Json:
    """Like `request_docs`, for a query whose `fields` are all optional."""
    named = _schema(fields)["properties"].items()
    parameters = [{"name": name, "in": "query", "schema": schema} for name, schema in named]
    return {"openapi_extra": {"parameters": parameters}} | response_docs(answer)


def error_docs(body: type) -> dict[int | str, Json]:
    return {"default": {"description": "An error", "content": _json(body)}}


def _json(kind: object) -> Json:
    return {"application/json": {"schema": _output_schema(kind)}}


def _stream(kinds: EventTypes) -> Json:
    """Describes a stream of server-sent events by the schema of one event."""
    structs = [_output_schema(kind) for kind in kinds if not isinstance(kind, str)]
    text = {"type": "string"}
    data: Json = text | {
        "contentMediaType": "application/json",
        "contentSchema": {"anyOf": structs},
    }
    if words := [kind for kind in kinds if isinstance(kind, str)]:
        data = {"anyOf": [data, text | {"enum": words}]}
    event = {"type": "object", "properties": {"event": text, "data": data}, "required": ["data"]}
    return {"text/event-stream": {"schema": event}}


def _joined(structs: tuple[type, ...]) -> Json:
    """The schema of one object that has the fields of all `structs`."""
    parts = list(map(_schema, structs))
    return {
        "type": "object",
        "properties": {k: v for part in parts for k, v in part["properties"].items()},
        "required": [name for part in parts for name in part.get("required", [])],
    }


def _output_schema(kind: object) -> Any:
    """The schema of what Baton sends, in which a field with a default is always present."""

    def require_defaults(node: Json) -> Json:
        fields = node.get("properties", {}) if node.get("type") == "object" else {}
        always = [name for name, field in fields.items() if "default" in field]
        return node | {"required": [*node.get("required", []), *always]} if always else node

    return _schema(kind, require_defaults)


def _schema(kind: object, adjust: Callable[[Json], Json] = dict) -> Any:
    """The JSON schema of `kind` with its references inlined, and `adjust` applied to each."""
    (reference,), definitions = msgspec.json.schema_components([kind], ref_template="{name}")

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(inline, node))
        if not isinstance(node, dict):
            return node
        target = adjust(definitions[node["$ref"]]) if "$ref" in node else {}
        return {key: inline(value) for key, value in (target | node).items() if key != "$ref"}

    return inline(reference)


def serve_schema(app: FastAPI) -> None:
    """Adds /openapi.json. Call it once every other route is there."""
    schema = app.openapi()
    schemes = {"key": {"type": "http", "scheme": "bearer"}}
    schema |= {"components": {"securitySchemes": schemes}, "security": [{"key": []}, {}]}

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi(request: Request) -> Response:
        prefix = request.scope.get("root_path")
        return json_response(schema | ({"servers": [{"url": prefix}]} if prefix else {}))
