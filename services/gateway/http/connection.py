"""uvicorn's HTTP protocol, with the limits on a connection that it lacks."""

import asyncio
from collections import OrderedDict
from http import HTTPStatus
from typing import ClassVar

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from baton.services.common.http_policy import HEAD_SECONDS, MAX_HEAD_BYTES
from baton.services.common.limits import most_connections
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.errors import error_body

MAX_PIPELINED_REQUESTS = 64
# The parser does not say where in its input the headers ended, so it is fed this much at a time.
_SLICE_BYTES = 4096


class LimitedProtocol(HttpToolsProtocol):
    """Limits the size of headers, the time they take, pipelined requests and connections.

    A connection is always being answered, under the keep-alive timer, or under the header deadline.
    That deadline runs from the connection's start, or from the first byte after a response, until a
    request's headers are complete. So it also ends the unread body of a refused request.

    When there are too many connections, a new one closes the one that has longest been without a
    whole request. Refusing the new one would let a client lock all others out with idle ones.
    """

    _without_request: ClassVar[OrderedDict["LimitedProtocol", None]] = OrderedDict()  # oldest first

    _head_deadline: asyncio.TimerHandle | None = None
    _head_bytes = 0  # since the parser last completed anything; a chunked body's trailers count too
    _in_head = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_deadline()
        self._without_request[self] = None
        if len(self.connections) > most_connections():
            oldest, _ = self._without_request.popitem(last=False)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._without_request.pop(self, None)
        self._stop_deadline()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE_BYTES):
            piece = data[start : start + _SLICE_BYTES]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._close(ApiError(431, f"The headers may have {MAX_HEAD_BYTES} bytes at most."))
            elif len(self.pipeline) > MAX_PIPELINED_REQUESTS:
                self.transport.abort()
            if self.transport.is_closing():
                return
        if not self._answering and self.timeout_keep_alive_task is None:
            self._start_deadline()

    def on_message_begin(self) -> None:
        self._in_head = True
        self._unset_keepalive_if_required()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes, self._in_head = 0, False
        self._stop_deadline()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()
        if self._answering:
            self._without_request.pop(self, None)
        else:  # it was answered before its body had arrived
            self._stop_deadline()
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def on_response_complete(self) -> None:
        # With pipelining, `cycle` is already the next request's.
        if self in self.connections and (not self._answering or self.cycle.more_body):
            self._without_request[self] = None
        super().on_response_complete()  # type: ignore[no-untyped-call, unused-ignore]

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _start_deadline(self) -> None:
        if self._head_deadline is None:
            late = ApiError(408, f"The headers did not arrive within {HEAD_SECONDS} s.")
            self._head_deadline = self.loop.call_later(HEAD_SECONDS, self._close, late)

    def _stop_deadline(self) -> None:
        if self._head_deadline is not None:
            self._head_deadline.cancel()
            self._head_deadline = None

    def _close(self, error: ApiError) -> None:
        """Closes the connection, sending `error` first unless another response is under way."""
        if self._in_head and not self._answering and not self.transport.is_closing():
            body = msgspec.json.encode(error_body(error))
            head = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
                "connection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
