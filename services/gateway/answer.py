"""Sends a run's result, whole or as a stream, for as long as the client listens."""

import asyncio
import logging
from contextlib import aclosing
from typing import Protocol, runtime_checkable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.services.gateway.bodies import json_response
from baton.services.gateway.errors import HUNG_UP, ApiError, as_api_error
from baton.services.gateway.journal import RUN
from baton.services.gateway.pipeline import Run
from baton.services.gateway.request import Delta

# Tokens pile up while a client is not reading. After one to two times this, it is given up.
READER_SECONDS = 15

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would deliver the tokens in bursts
]

_log = logging.getLogger(__name__)


class Format(Protocol):
    """How a protocol words an answer."""

    def whole(self, choices: list[Delta]) -> object:
        """The JSON body when not streaming, from one delta for each choice."""


@runtime_checkable
class StreamFormat(Format, Protocol):
    def chunk(self, delta: Delta) -> bytes: ...

    def end(self) -> bytes: ...

    def failure(self, error: ApiError) -> bytes:
        """Ends a stream in place of `end`."""


class Answer(Response):
    """Sends no header before the first token, so a failure until then has its own status."""

    def __init__(self, run: Run, wording: Format, *, stream: bool) -> None:
        super().__init__()
        self._run = run
        self._wording = wording
        self._stream = wording if stream and isinstance(wording, StreamFormat) else None
        self._streaming = False
        self._unsent: bytes | None = None  # the chunk that is waiting for the client

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[RUN] = self._run
        try:
            await self._send_until_hang_up(scope, receive, send)
        except Exception as error:
            if not (self._stream and self._streaming):
                raise
            failure = as_api_error(error)
            self._run.failed_with = failure.status
            if failure.status == 500:
                _log.exception("a stream failed")
            await send({"type": "http.response.body", "body": self._stream.failure(failure)})

    async def _send_until_hang_up(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message still to come is the disconnection.
        hang_up = asyncio.ensure_future(receive())
        sending = asyncio.create_task(
            self._send_stream(self._stream, send)
            if self._stream
            else self._send_whole(scope, receive, send)
        )
        try:
            while not (hang_up.done() or sending.done()):
                unsent = self._unsent
                await asyncio.wait(
                    [hang_up, sending], timeout=READER_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                if unsent is not None and unsent is self._unsent and not hang_up.done():
                    raise ApiError(408, "The client did not read the stream quickly enough.")
        except asyncio.CancelledError:
            # The server does this to requests that outlast its shutdown.
            raise ApiError(503, "The gateway is shutting down.") from None
        finally:
            hang_up.cancel()
            sending.cancel()
        if sending.done():
            sending.result()
        else:
            self._run.failed_with = HUNG_UP

    async def _send_stream(self, wording: StreamFormat, send: Send) -> None:
        async with aclosing(self._run.deltas()) as arrivals:
            async for deltas in arrivals:
                body = b"".join(map(wording.chunk, deltas))
                if not self._streaming:
                    self._streaming = True
                    headers = [*_STREAM_HEADERS, (b"x-request-id", self._run.id.encode())]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                self._unsent = body
                await send({"type": "http.response.body", "body": body, "more_body": True})
                self._unsent = None
        await send({"type": "http.response.body", "body": wording.end()})

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        choices = await self._run.choices()

        def render() -> Response:
            return json_response(self._wording.whole(choices), 200, {"x-request-id": self._run.id})

        # With log-probabilities this is enough work to stall other streams.
        response = await asyncio.to_thread(render)
        await response(scope, receive, send)
