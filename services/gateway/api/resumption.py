"""Lets a client continue a broken stream at any gateway, by `Last-Event-ID`.

A stream's journal lists its deltas as token ids. Replaying it through a new run and formatter
rebuilds all their state, and the workers then continue from those tokens, as after a failover.
Redis gets the journal in pieces, and each event's id carries the end that Redis may not have yet,
so no event waits for a write.

Only a client that asks gets ids: some, such as `vllm bench serve`, fail on an `id:` line.
"""

import asyncio
import secrets
import time
from typing import Self

import msgspec
from msgspec import Struct
from starlette.requests import HTTPConnection

from baton.services.gateway.api.formatter import StreamFormatter
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.bodies import BODY_DIGEST, LAST_EVENT_ID
from baton.services.gateway.offload import offload
from baton.services.gateway.request import Delta
from baton.services.gateway.run import JournalEntry, Run, RunIdentity
from baton.services.gateway.storage.journals import KEPT_SECONDS, JournalStore

FIRST_ID = "0"  # the `Last-Event-ID` that starts a stream with ids
PIECE_BYTES = 512  # about 45 tokens
# With more, about 450 tokens, an id would near the 8 KB that nginx allows a header. Such an id
# leaves them out, and works once Redis has caught up.
MAX_TAIL_BYTES = 5120
RETRY_SECONDS = 0.5

_decode_entries = msgspec.json.Decoder(JournalEntry).decode_lines


class _Cursor(Struct, array_like=True):
    """The content of an event's id."""

    identity: RunIdentity
    journal: str  # its name in Redis
    stored: int  # how many of the journal's bytes to read from there
    tail: bytes  # the bytes after those
    events: int  # how many the client has of the last entry's, and then of the stream's end


class _Journal:
    """One connection's journal, with an entry on each line, and its copy in Redis."""

    def __init__(self, store: JournalStore, data: bytes) -> None:
        # A resumed stream may part from what its predecessor wrote last, so it has its own name.
        self.name, self.data, self.stored = secrets.token_hex(12), bytearray(data), 0
        self._store, self._loop = store, asyncio.get_running_loop()
        self._written, self._is_writing = time.monotonic(), False
        self._writer: asyncio.Task[None] | None = None

    def add(self, entry: JournalEntry) -> None:
        """Appends an entry, from any thread, and starts a write if one is due."""
        self.data += msgspec.json.encode(entry) + b"\n"
        expires = self.stored and time.monotonic() - self._written > KEPT_SECONDS / 10
        if not self._is_writing and (expires or len(self.data) - self.stored >= PIECE_BYTES):
            self._is_writing = True
            self._loop.call_soon_threadsafe(self._start_writing)

    async def write(self) -> None:
        data = bytes(self.data[self.stored :])
        end = self.stored + len(data)
        if not await self._store.append(self.name, self.stored, data):
            await self._store.append(self.name, 0, bytes(self.data[:end]))
        self.stored, self._written = end, time.monotonic()

    def _start_writing(self) -> None:
        self._writer = asyncio.create_task(self._catch_up())

    async def _catch_up(self) -> None:
        try:
            await self.write()
            while len(self.data) - self.stored >= PIECE_BYTES:
                await self.write()
        except ApiError:
            await asyncio.sleep(RETRY_SECONDS)
        self._is_writing = False


class ResumableFormatter:
    """A `StreamFormatter` that gives another's events ids, and omits those the client has."""

    def __init__(
        self, run: Run, inner: StreamFormatter, store: JournalStore, place: str, journal: bytes
    ) -> None:
        self._run, self._inner, self._store, self._place = run, inner, store, place
        self._journal = _Journal(store, journal)
        self._events = 0  # as in `_Cursor`
        self._received = 0  # of those, how many reached the client before it resumed
        self._owed = b""  # events of the last replayed entry that did not reach it
        self._replayed: tuple[_Cursor, bytes] | None = None  # with all that entry's, until `begin`
        # A journal has no log-probabilities, so no event that has some may be owed. A beam
        # comes whole, in one event.
        run.is_token_by_token = run.request.logprobs is not None and not run.request.beams

    @classmethod
    async def open(cls, request: HTTPConnection, run: Run, inner: StreamFormatter) -> Self:
        """Starts a stream with ids, or brings `run` and `inner` to the request's Last-Event-ID."""
        if (body := request.scope.get(BODY_DIGEST)) is None:
            raise ApiError(400, "This route's streams cannot be resumed. Omit Last-Event-ID.")
        store: JournalStore = request.app.state.journals
        place = store.place(f"{request.scope['route'].path} {body} {run.prompts[0].params.scope}")
        if (event_id := request.headers[LAST_EVENT_ID]) == FIRST_ID:
            return cls(run, inner, store, place, b"")
        if (content := store.read_id(place, event_id)) is None:
            message = (
                f"Last-Event-ID must be {FIRST_ID}, or the id of an event that answered the same "
                "body with the same API key."
            )
            raise ApiError(400, message, code="unknown_event_id")
        cursor = msgspec.msgpack.decode(content, type=_Cursor)
        stored = await store.read(cursor.journal, cursor.stored) if cursor.stored else b""
        if stored is None:
            message = f"The stream is over {KEPT_SECONDS} s old, or Redis has lost its tokens."
            raise ApiError(410, message, code="stream_expired")
        self = cls(run, inner, store, place, stored + cursor.tail)
        deltas, events = await offload(lambda: self._replay(cursor), 64 * len(self._journal.data))
        await run.validate_replay(deltas)
        self._replayed = cursor, events
        return self

    async def begin(self) -> None:
        """Gives a resumed stream its own journal in Redis. Call it before the first event.

        It is apart from `open`, so that a request which the workers refuse leaves nothing there.
        """
        if self._replayed:
            cursor, events = self._replayed
            if cursor.stored:
                await self._journal.write()
            self._received = cursor.events
            self._owed, self._replayed = self._with_ids(events), None

    def response(self, choices: list[Delta]) -> object:
        return self._inner.response(choices)

    def chunk(self, delta: Delta) -> bytes:
        self._journal.add(JournalEntry.of(delta))
        self._events = self._received = 0
        return self._with_ids(self._inner.chunk(delta))

    def end(self) -> bytes:
        return self._with_ids(self._inner.end())

    def error_event(self, error: ApiError) -> bytes:
        """The error event. It has no id, so that the client can retry from the event before it."""
        return self._inner.error_event(error)

    def _replay(self, cursor: _Cursor) -> tuple[list[Delta], bytes]:
        """Returns the journal's deltas, and the events of the last."""
        deltas = self._run.replay(cursor.identity, _decode_entries(self._journal.data))
        events = b""
        for delta in deltas:
            events = self._inner.chunk(delta)
        return deltas, events

    def _with_ids(self, events: bytes) -> bytes:
        journal, identity = self._journal, self._run.identity
        stored, end = journal.stored, len(journal.data)
        stored = stored if end - stored <= MAX_TAIL_BYTES else end
        cursor = _Cursor(identity, journal.name, stored, bytes(journal.data[stored:end]), 0)
        pieces, self._owed = [self._owed], b""
        for event in events.split(b"\n\n")[:-1]:
            self._events = cursor.events = self._events + 1
            if self._events > self._received:
                content = msgspec.msgpack.encode(cursor)
                event_id = self._store.write_id(self._place, journal.name, content)
                pieces.append(b"id: %b\n%b\n\n" % (event_id, event))
        return b"".join(pieces)
