"""Bodies are checked by msgspec, so the OpenAPI page has to be told about them."""

from typing import Any

import msgspec
from fastapi import FastAPI

from baton.services.gateway.request import Json

_JSON: Json = {"application/json": {"schema": {}}}
ERRORS: dict[int | str, Json] = {"default": {"description": "An error", "content": _JSON}}


def takes(*bodies: type | tuple[type, ...], streams: bool = False) -> Json:
    """The decorator's arguments for a route that reads one of `bodies`.

    A tuple is one body, whose fields are read by several structs.
    """
    schemas = [_schema(body if isinstance(body, tuple) else (body,)) for body in bodies]
    schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    body = {"required": True, "content": {"application/json": {"schema": schema}}}
    events: Json = {"text/event-stream": {}} if streams else {}
    return {"openapi_extra": {"requestBody": body}, "responses": {200: {"content": _JSON | events}}}


def _schema(structs: tuple[type, ...]) -> Json:
    references, definitions = msgspec.json.schema_components(structs, ref_template="{name}")

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(inline, node))
        if not isinstance(node, dict):
            return node
        target = definitions[node["$ref"]] if "$ref" in node else {}
        return {key: inline(value) for key, value in (target | node).items() if key != "$ref"}

    parts = inline(list(references))
    return {
        "type": "object",
        "properties": {k: v for part in parts for k, v in part["properties"].items()},
        "required": [name for part in parts for name in part.get("required", [])],
    }


def offer_key(app: FastAPI) -> None:
    """Lets the page send a key. Call it once every route is there."""
    schema = app.openapi()
    schemes = {"key": {"type": "http", "scheme": "bearer"}}
    schema |= {"components": {"securitySchemes": schemes}, "security": [{"key": []}, {}]}
    app.openapi = lambda: schema  # type: ignore[method-assign]
