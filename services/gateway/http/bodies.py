"""Reads a request's JSON body within limits of size and time, and converts it to structs."""

import asyncio
import codecs
import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import inspect
from starlette.requests import ClientDisconnect, Request

from baton.services.gateway.errors import HUNG_UP, ApiError, bad_field
from baton.services.gateway.offload import offload

MAX_BODY_BYTES = 16 * 2**20
MAX_MEDIA_BODY_BYTES = 128 * 2**20  # in its place, for a model that reads media
BODY_SECONDS = 60
# The most objects, arrays and strings in a body. Decoding and validating are single C calls, whose
# time and memory depend on this count and not on the bytes.
MAX_BODY_PARTS = 500_000
INLINE_BODY_BYTES = 2**16  # a larger body is parsed in a thread
# For all bodies together, while they arrive and wait to be parsed. Inline ones are never refused.
MAX_BUFFERED_BYTES = 512 * 2**20
BODY_SIZE = "baton.body_size"  # the key of the body's size in the ASGI scope
BODY_DIGEST = "baton.body_digest"  # that of its digest, in a request with the header below
LAST_EVENT_ID = "last-event-id"

_Body = TypeVar("_Body")
_FIELD_PATH = re.compile(r" - at (?:`key` in )?`\$\.(.*)`$")
_type_info: Callable[[Any], inspect.Type] = functools.cache(inspect.type_info)
_COERCIBLE = re.compile(r", got `(?:null|float)`")
_MISSING_FIELD = re.compile(r"Object missing required field `(.*)`$")


class _Buffers:
    """Counts the bytes of the bodies that this process holds unparsed."""

    def __init__(self) -> None:
        self._bytes = 0

    @contextlib.contextmanager
    def new(self) -> Iterator[bytearray]:
        """Yields an empty buffer, to be filled only through `extend`."""
        data = bytearray()
        try:
            yield data
        finally:
            self._bytes -= len(data)
            data.clear()  # an error's traceback would keep it until a garbage collection

    def extend(self, data: bytearray, piece: bytes) -> None:
        data += piece
        self._bytes += len(piece)
        if len(data) > INLINE_BODY_BYTES and self._bytes > MAX_BUFFERED_BYTES:
            raise ApiError(429, "The gateway is holding too many large bodies. Try again.")


_buffers = _Buffers()


async def read_body(request: Request, parse: Callable[[dict[str, Any]], _Body]) -> _Body:
    """Reads the body's JSON object and returns `parse` of it, in a thread if the body is large."""

    def work() -> _Body:
        if LAST_EVENT_ID in request.headers:
            request.scope[BODY_DIGEST] = hashlib.sha256(data).hexdigest()
        return parse(_fields(data))

    with _buffers.new() as data:
        await _read(request, data)
        request.scope[BODY_SIZE] = len(data)
        return work() if len(data) <= INLINE_BODY_BYTES else await offload(work, len(data))


async def read_struct(request: Request, kind: type[_Body]) -> _Body:
    return await read_body(request, lambda fields: convert(fields, kind))


def _fields(data: bytearray) -> dict[str, Any]:
    """The body's JSON object, whatever the Content-Type says. A null field counts as absent."""
    check_parts(data)
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


def check_parts(data: bytes | bytearray) -> None:
    if len(data) > MAX_BODY_PARTS and _count_parts(data) > MAX_BODY_PARTS:
        problem = f"{MAX_BODY_PARTS} objects, arrays and strings at most, counting JSON in strings"
        raise ApiError(413, f"The body may have {problem}.")


def _count_parts(data: bytes | bytearray) -> int:
    """Counts objects, arrays and strings, also within strings, which may be decoded in turn."""
    openings = sum(map(data.count, (b"{", b"[", rb"\u007b", rb"\u007B", rb"\u005b", rb"\u005B")))
    return openings + (data.count(b'"') + data.count(rb"\u0022")) // 2


async def _read(request: Request, data: bytearray) -> None:
    most = MAX_MEDIA_BODY_BYTES if request.app.state.takes_media else MAX_BODY_BYTES
    too_large = ApiError(413, f"The body may have {most} bytes at most.")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                _buffers.extend(data, piece)
                if len(data) > most:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
    except ClientDisconnect:
        raise ApiError(HUNG_UP, "The client hung up.") from None


def convert(fields: dict[str, Any], kind: type[_Body]) -> _Body:
    """Validates `fields` as the struct `kind`, or raises a 400. Unknown fields are ignored."""
    with _naming_the_field():
        return _convert(fields, kind)


def convert_text(fields: Mapping[str, str], kind: type[_Body]) -> _Body:
    """Like `convert`, for a query or a form, in which numbers are text."""
    with _naming_the_field():
        return msgspec.convert(dict(fields), kind, strict=False)


@contextlib.contextmanager
def _naming_the_field() -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        if path := _FIELD_PATH.search(str(error)):
            raise bad_field(path[1].removesuffix("[...]"), str(error)[: path.start()]) from error
        if missing := _MISSING_FIELD.match(str(error)):
            raise bad_field(missing[1], "is required") from error
        raise ApiError(400, str(error)) from error


def _convert(fields: dict[str, Any], kind: type[_Body]) -> _Body:
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        if not _COERCIBLE.search(str(error)):
            raise
    return msgspec.convert(_coerced(fields, _type_info(kind)), kind, str_keys=True)


def _coerced(value: Any, kind: inspect.Type) -> Any:
    """`value` without null struct fields, and with 2 for 2.0. Untyped JSON is left as it is."""
    for option in kind.types if isinstance(kind, inspect.UnionType) else (kind,):
        if isinstance(option, inspect.StructType) and isinstance(value, dict) and value:
            given = {name: each for name, each in value.items() if each is not None}
            known = (field for field in option.fields if field.name in given)
            return given | {field.name: _coerced(given[field.name], field.type) for field in known}
        if isinstance(option, inspect.ListType) and isinstance(value, list):
            item = option.item_type
            return [_coerced(each, item) if isinstance(each, dict) else each for each in value]
        if isinstance(option, inspect.IntType) and isinstance(value, float) and value.is_integer():
            return int(value)
    return value
