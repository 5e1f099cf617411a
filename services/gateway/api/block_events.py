"""The base of the protocols that stream a reply as content blocks: Messages and Responses."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Protocol

from baton.services.gateway.http.responses import sse_event
from baton.services.gateway.reply.blocks import Block
from baton.services.gateway.reply.parser import ReplyParser
from baton.services.gateway.request import Delta
from baton.services.gateway.run import Run


class Event(Protocol):
    """A struct whose `type` is also the name of the server-sent event that carries it."""

    @property
    def type(self) -> str: ...


Events = Iterator[Event]


class BlockFormatter(ABC):
    """Parses a run's only choice into blocks. A subclass gives the events for each change."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._open_block: Block | None = None
        self._offsets: list[int] = []  # where each token starts in the reply's text
        self._last_delta: Delta

    @cached_property
    def _parser(self) -> ReplyParser:  # made late, since a resumed run takes over the calls' ids
        return self._run.new_parser(0)

    @abstractmethod
    def _final_response(self) -> object: ...

    @abstractmethod
    def _stream_start(self) -> Events: ...

    @abstractmethod
    def _block_start(self, block: Block) -> Events: ...

    @abstractmethod
    def _block_delta(self, block: Block, text: str) -> Events: ...

    @abstractmethod
    def _block_stop(self, block: Block) -> Events: ...

    @abstractmethod
    def _stream_stop(self) -> Events: ...

    def response(self, choices: list[Delta]) -> object:
        self._parse(choices[0])
        return self._final_response()

    def chunk(self, delta: Delta) -> bytes:
        events = list(self._stream_start()) if delta.position == 0 else []
        for block, text in self._parse(delta):
            if block is not self._open_block:
                events += self._stop_open_block()
                events += self._block_start(block)
                self._open_block = block
            events += self._block_delta(block, text)
        return encode_events(events)

    def end(self) -> bytes:
        return encode_events([*self._stop_open_block(), *self._stream_stop()])

    def _stop_open_block(self) -> Iterable[Event]:
        return self._block_stop(self._open_block) if self._open_block else ()

    def _parse(self, delta: Delta) -> list[tuple[Block, str]]:
        self._last_delta = delta
        self._offsets += delta.offsets
        return self._parser.push(delta.text, delta.finish)


def encode_events(events: list[Event]) -> bytes:
    return b"".join(b"event: %b\n%b" % (each.type.encode(), sse_event(each)) for each in events)
