"""Sends a run's response, whole or as a stream, for as long as the client listens."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing
from functools import partial

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.services.gateway.api.formatter import Formatter, PlainText, StreamFormatter
from baton.services.gateway.api.resumption import ResumableFormatter
from baton.services.gateway.errors import HUNG_UP, ApiError, as_api_error
from baton.services.gateway.http.bodies import BODY_SIZE, LAST_EVENT_ID
from baton.services.gateway.http.lazy_json import BLOCK_BYTES, json_pieces, next_block
from baton.services.gateway.request import Delta
from baton.services.gateway.run import Run
from baton.services.gateway.telemetry.request_log import FAILURE, RUN

# Tokens pile up while a client is not reading, so it is dropped after one to two times this.
READER_SECONDS = 15
# Chunks with more entries (tokens and log-probabilities), about 10 ms of work, are made in a
# thread.
INLINE_ENTRIES = 4096

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would deliver the tokens in bursts
]

_log = logging.getLogger(__name__)


class GenerationResponse(Response):
    """Runs a request and sends its output.

    Headers wait for the first token, so that a failure until then gets its own HTTP status.
    `before_end` runs once the formatter has all the output, and before the client can know that.
    """

    def __init__(
        self,
        run: Run,
        formatter: Formatter,
        *,
        stream: bool,
        before_end: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        super().__init__()
        self._before_end = before_end
        self._run = run
        self._formatter = formatter
        self._stream = formatter if stream and isinstance(formatter, StreamFormatter) else None
        self._streaming = False
        self._unsent: bytes | None = None  # the chunk that is waiting for the client
        self._repeated_entries = 0
        request, longest = run.request, max(len(prompt.tokens) for prompt in run.prompts)
        self._entries_per_token = 1 + (request.logprobs or 0)
        # A first chunk may repeat its prompt, which is cheap as long as that is only text or ids.
        scored = request.prompt_logprobs
        self._prompt_entries = longest // 64 if scored is None else longest * (1 + scored)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[RUN] = self._run
        # The first and last events of /v1/responses repeat much of the request.
        self._repeated_entries = scope.get(BODY_SIZE, 0) // 256
        if self._stream and LAST_EVENT_ID in (request := HTTPConnection(scope)).headers:
            self._stream = await ResumableFormatter.open(request, self._run, self._stream)
        try:
            if not await self._send_until_hang_up(receive, send):
                scope[FAILURE] = ApiError(HUNG_UP, "The client hung up.")
        except Exception as error:
            if not self._streaming:
                raise
            failure = scope[FAILURE] = as_api_error(error)
            if failure.status == 500:
                _log.exception("a stream failed")
            if self._stream:  # a response that is not a stream can only be cut off
                await send(
                    {"type": "http.response.body", "body": self._stream.error_event(failure)}
                )

    async def _send_until_hang_up(self, receive: Receive, send: Send) -> bool:
        """Sends the response until the client hangs up. True if all was sent."""
        # The body has been read, so the only message still to come is the disconnection.
        hang_up = asyncio.ensure_future(receive())
        sending = asyncio.create_task(
            self._send_stream(self._stream, send) if self._stream else self._send_whole(send)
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
            # uvicorn cancels the requests that outlast its shutdown.
            raise ApiError(503, "The gateway is shutting down.", code="shutting_down") from None
        finally:
            hang_up.cancel()
            sending.cancel()
        self._run.mark_conversation()
        if sending.done():
            sending.result()
        return sending.done()

    async def _send_stream(self, formatter: StreamFormatter, send: Send) -> None:
        async with aclosing(self._run.deltas()) as arrivals:
            async for deltas in arrivals:
                await self._begin(formatter)
                chunks = map(formatter.chunk, deltas)
                if sum(map(self._entries, deltas)) <= INLINE_ENTRIES:
                    await self._send_chunks(b"".join(chunks), send)
                    continue
                while block := await asyncio.to_thread(next_block, chunks):
                    for start in range(0, len(block), BLOCK_BYTES):  # one chunk may be far longer
                        await self._send_chunks(block[start : start + BLOCK_BYTES], send)
        await self._begin(formatter)
        if self._before_end:
            await self._before_end()
        inline = self._repeated_entries <= INLINE_ENTRIES
        end = formatter.end() if inline else await asyncio.to_thread(formatter.end)
        if not self._streaming:  # it was resumed after its last token
            await self._start(_STREAM_HEADERS, send)
        await send({"type": "http.response.body", "body": end})

    async def _begin(self, formatter: StreamFormatter) -> None:
        if not self._streaming and isinstance(formatter, ResumableFormatter):
            await formatter.begin()

    def _entries(self, delta: Delta) -> int:
        """Estimates the work of formatting `delta`, for comparison with `INLINE_ENTRIES`."""
        own = len(delta.tokens) * self._entries_per_token
        return own if delta.position else own + self._prompt_entries + self._repeated_entries

    async def _send_chunks(self, body: bytes, send: Send) -> None:
        if not self._streaming:
            await self._start(_STREAM_HEADERS, send)
        self._unsent = body
        await send({"type": "http.response.body", "body": body, "more_body": True})
        self._unsent = None

    async def _start(self, headers: list[tuple[bytes, bytes]], send: Send) -> None:
        self._streaming = True
        headers = [*headers, (b"x-request-id", self._run.id.encode())]
        if weights := self._run.system_fingerprint:  # for the protocols that have no such field
            headers.append((b"x-system-fingerprint", weights.encode()))
        await send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _send_whole(self, send: Send) -> None:
        respond = partial(self._formatter.response, await self._run.choices())
        body = None
        if self._before_end:
            body = await asyncio.to_thread(respond)
            await self._before_end()

        headers = [(b"content-type", b"application/json")]

        def render() -> Iterator[bytes]:
            if isinstance(value := body or respond(), PlainText):
                headers[0] = b"content-type", b"text/plain; charset=utf-8"
                yield value.encode()
            else:
                yield from json_pieces(value)

        pieces = render()
        block = await asyncio.to_thread(next_block, pieces)
        if len(block) < BLOCK_BYTES:
            headers.append((b"content-length", b"%d" % len(block)))
        await self._start(headers, send)
        while len(block) >= BLOCK_BYTES:
            await send({"type": "http.response.body", "body": block, "more_body": True})
            block = await asyncio.to_thread(next_block, pieces)
        await send({"type": "http.response.body", "body": block})
