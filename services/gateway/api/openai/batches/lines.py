"""Reads and answers the lines of a batch file, for /v1/batches and for `baton run-batch`."""

import codecs
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from baton.services.gateway.api.formatter import Formatter
from baton.services.gateway.api.openai.routes import parse_request
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.bodies import INLINE_BODY_BYTES, MAX_BODY_BYTES, check_parts
from baton.services.gateway.offload import offload
from baton.services.gateway.pipeline import Pipeline
from baton.services.gateway.request import Json
from baton.services.gateway.run import Run

Endpoint = Literal[
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/pooling",
    "/classify",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
]


class BatchRequest(Struct):
    custom_id: Annotated[str, Meta(min_length=1, max_length=1024)] | int
    url: Endpoint
    body: Json
    method: Literal["POST"] = "POST"


class _Named(Struct):
    custom_id: str | int


class BatchResult(Struct):
    id: str
    custom_id: str | int | None
    response: Json | None
    error: Json | None


@dataclass
class Line:
    number: int
    size: int
    custom_id: str | int | None = None
    request: BatchRequest | None = None
    problem: str = ""  # why the line could not be read as a request

    def answered(self, result_id: str, run: Run, body: object) -> BatchResult:
        response = {"status_code": 200, "request_id": run.id, "body": body}
        return BatchResult(result_id, self.custom_id, response, None)

    def failed(self, result_id: str, failure: ApiError) -> BatchResult:
        code = failure.code or ("server_error" if failure.status >= 500 else "invalid_request")
        error = {"code": code, "message": failure.message, "line": self.number}
        return BatchResult(result_id, self.custom_id, None, error)


def read_lines(raw: Any, *, most_lines: int | None = None) -> Iterator[Line]:
    """The lines that are not blank, of a binary file that has `peek`. Raises ValueError.

    A gateway gives `most_lines`, and its lines then also have the other limits of a request's body.
    """
    wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    text = io.TextIOWrapper(raw, "utf-16" if wide else "utf-8", errors="surrogateescape")
    pieces = iter(partial(text.readline, MAX_BODY_BYTES + 2), "")
    try:
        for number, content in enumerate(pieces, 1):
            if most_lines is not None and number > most_lines:
                raise ValueError(f"has more than {most_lines} lines")
            if len(content) > MAX_BODY_BYTES + 1:
                if not content.endswith("\n"):  # skips the rest, without holding it
                    any(piece.endswith("\n") for piece in pieces)
            elif not (content := content.removeprefix("\ufeff").strip()):
                continue
            yield _read(number, content.encode(errors="surrogateescape"), most_lines is not None)
    except UnicodeError as error:
        raise ValueError(f"is not valid UTF-16: {error}") from error


def _read(number: int, data: bytes, is_limited: bool) -> Line:
    line = Line(number, len(data))
    try:
        if len(data) > MAX_BODY_BYTES:
            raise ValueError(f"a line may have {MAX_BODY_BYTES} bytes at most")
        if is_limited:
            check_parts(data)
        line.custom_id = msgspec.json.decode(data, type=_Named).custom_id
        line.request = msgspec.json.decode(data, type=BatchRequest)
    except (ValueError, RecursionError, ApiError) as error:
        line.problem = str(error)
    return line


def without_repeats(lines: Iterable[Line]) -> Iterator[Line]:
    """Yields the lines, with a problem in place of each request that repeats a `custom_id`."""
    seen: dict[str | int, int] = {}
    for line in lines:
        first = seen.setdefault(line.request.custom_id, line.number) if line.request else None
        if first not in (None, line.number):
            line.request, line.problem = None, f"line {first} has the same custom_id"
        yield line


async def prepare_body(
    pipeline: Pipeline, url: str, fields: Json, size: int = 0
) -> tuple[Run, Formatter]:
    """The run for a body of about `size` bytes that did not come by HTTP, and its formatter."""
    given = {name: value for name, value in fields.items() if value is not None}
    parse = partial(parse_request, url, given | {"stream": False})
    parsed = parse() if size <= INLINE_BODY_BYTES else await offload(parse, size)
    run = await pipeline.prepare(parsed.request)
    return run, parsed.formatter(run)
