"""Reads a multipart form with one file, which is passed on as it arrives and never held whole."""

import asyncio
from collections.abc import Awaitable, Callable

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect, Request

from baton.services.gateway.errors import HUNG_UP, ApiError, bad_field

MAX_FILE_BYTES = 200 * 2**20
UPLOAD_SECONDS = 600
MAX_FORM_BYTES = 2**16  # of all that is not the file
MAX_FILENAME_CHARACTERS = 512


class _Form:
    """Collects what the parser finds. The part called `file` goes to `pending`."""

    def __init__(self) -> None:
        self.fields: dict[str, bytearray] = {}
        self.filename: str | None = None
        self.pending = bytearray()
        self.is_whole = False
        self._header, self._options = bytearray(), dict[bytes, bytes]()
        self._target = bytearray()

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_part,
                "on_part_data": lambda data, start, end: self._target.extend(data[start:end]),
                "on_end": lambda: setattr(self, "is_whole", True),
            },
        )

    def _end_header(self) -> None:
        if self._header.lower().startswith(name := b"content-disposition"):
            _, self._options = parse_options_header(bytes(self._header[len(name) :]))
        self._header.clear()

    def _begin_part(self) -> None:
        options, self._options = self._options, {}
        name = options.get(b"name", b"").decode(errors="replace")
        if name.endswith("[]") and name in self.fields:  # a list, whose items go between commas
            self._target = self.fields[name]
            self._target += b","
        elif name != "file":
            self._target = self.fields[name] = bytearray()
        elif self.filename is not None:
            raise bad_field("file", "must be given once")
        else:
            self.filename = options.get(b"filename", b"upload").decode(errors="replace")
            self._target = self.pending


async def read_upload(
    request: Request, write: Callable[[bytes], Awaitable[None]]
) -> tuple[str, dict[str, str]]:
    """Gives the form's `file` to `write`, and returns its name and the other fields."""
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise ApiError(400, "The body must be multipart/form-data, with a `file`.")
    too_large = ApiError(413, f"A file may have {MAX_FILE_BYTES} bytes at most.", param="file")
    if int(request.headers.get("content-length", 0)) > MAX_FILE_BYTES + MAX_FORM_BYTES:
        raise too_large
    form, received, written = _Form(), 0, 0
    try:
        parser = form.parser(options[b"boundary"])
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for piece in request.stream():
                parser.write(piece)
                received, written = received + len(piece), written + len(form.pending)
                if written > MAX_FILE_BYTES:
                    raise too_large
                if received - written > MAX_FORM_BYTES:
                    raise ApiError(
                        413, f"The other fields may have {MAX_FORM_BYTES} bytes at most."
                    )
                await write(bytes(form.pending))
                form.pending.clear()
    except FormParserError as error:
        raise ApiError(400, f"The body is not valid multipart/form-data: {error}") from error
    except TimeoutError:
        raise ApiError(408, f"The file did not arrive within {UPLOAD_SECONDS} s.") from None
    except ClientDisconnect:
        raise ApiError(HUNG_UP, "The client hung up.") from None
    if not form.is_whole:
        raise ApiError(400, "The form ends before its last boundary.")
    if form.filename is None:
        raise bad_field("file", "is required")
    if len(form.filename) > MAX_FILENAME_CHARACTERS:
        raise bad_field("file", f"its name may have {MAX_FILENAME_CHARACTERS} characters at most")
    return form.filename, {
        name: data.decode(errors="replace") for name, data in form.fields.items()
    }
