"""JSON responses and server-sent events."""

import json
from collections.abc import Mapping

import msgspec
from starlette.responses import Response, StreamingResponse

from baton.services.gateway.http.lazy_json import json_pieces, next_block


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def long_json_response(value: object) -> Response:
    """A response for a value with lazy arrays, encoded in threads as the client reads it."""
    pieces = json_pieces(value)
    return StreamingResponse(iter(lambda: next_block(pieces), b""), media_type="application/json")


def sse_event(value: object) -> bytes:
    """A server-sent event, in ASCII: some clients decode each network read on its own."""
    try:
        return b"data: %b\n\n" % _in_ascii(msgspec.json.encode(value))
    except TypeError:  # the value has a lazy array, which is rare
        return b"".join([b"data: ", *map(_in_ascii, json_pieces(value)), b"\n\n"])


def _in_ascii(data: bytes) -> bytes:
    if data.isascii():
        return data
    # `json.dumps` escapes all that is not ASCII, but also quotes and backslashes, which we restore.
    quoted = json.dumps(data.decode()).encode()[1:-1]
    return quoted.replace(b"\\\\", b"\0").replace(b'\\"', b'"').replace(b"\0", b"\\")
