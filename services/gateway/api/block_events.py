"""For the protocols in which an answer is a list of blocks that open, grow and close."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from baton.services.gateway.http.bodies import event
from baton.services.gateway.pipeline import Run
from baton.services.gateway.reply.parser import Block, Reply
from baton.services.gateway.request import Delta, Json

Events = Iterator[Json]


class BlockFormat(ABC):
    """Words the one choice of a run. Each event is named by its `type`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._reply = Reply(run.prompts[0].rules)
        self._open: Block | None = None
        self._offsets: list[int] = []  # where each token starts
        self._last: Delta

    @abstractmethod
    def _answer(self) -> Json: ...

    @abstractmethod
    def _began(self) -> Events: ...

    @abstractmethod
    def _opened(self, block: Block) -> Events: ...

    @abstractmethod
    def _grew(self, block: Block, text: str) -> Events: ...

    @abstractmethod
    def _closed(self, block: Block) -> Events: ...

    @abstractmethod
    def _ended(self) -> Events: ...

    def whole(self, choices: list[Delta]) -> Json:
        self._read(choices[0])
        return self._answer()

    def chunk(self, delta: Delta) -> bytes:
        events = list(self._began()) if delta.position == 0 else []
        for block, text in self._read(delta):
            if block is not self._open:
                events += self._closed(self._open) if self._open else ()
                events += self._opened(block)
                self._open = block
            events += self._grew(block, text)
        return self._encode(events)

    def end(self) -> bytes:
        return self._encode([*(self._closed(self._open) if self._open else ()), *self._ended()])

    def _read(self, delta: Delta) -> list[tuple[Block, str]]:
        self._last = delta
        self._offsets += delta.offsets
        return self._reply.push(delta.text, last=delta.finish is not None)

    def _encode(self, events: list[Json]) -> bytes:
        return b"".join(b"event: %b\n%b" % (each["type"].encode(), event(each)) for each in events)
