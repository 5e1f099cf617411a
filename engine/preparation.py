"""Reads a sequence's adapter and compiles its grammar on other threads, before it is queued."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from baton.engine.adapters.cache import AdapterCache, HeldAdapter
from baton.engine.guidance.factory import GuideFactory, needs_guide
from baton.engine.scheduling.sequence import Sequence

_COMPILING_THREADS = 2

Wake = Callable[[], object]


class Preparation:
    """Gets sequences' adapters and grammars ready. Use it from the engine's thread."""

    def __init__(self, adapters: AdapterCache | None, guides: GuideFactory | None) -> None:
        self._adapters, self._guides = adapters, guides
        self._compiler = ThreadPoolExecutor(_COMPILING_THREADS)
        self.pending: dict[Sequence, Wake] = {}  # removing a sequence cancels it
        self._done: SimpleQueue[tuple[Sequence, Future[Any]]] = SimpleQueue()

    def start(self, seq: Sequence, wake: Wake) -> bool:
        """Starts on the next thing that `seq` lacks, and calls `wake` after it. False if none."""
        part: Future[Any]
        if seq.params.adapter and not seq.adapter:
            assert self._adapters is not None
            part = self._adapters.read(seq.params.adapter)
        elif needs_guide(seq.params) and not seq.guide:
            assert self._guides is not None
            output = seq.tokens[seq.prompt_length :]
            part = self._compiler.submit(self._guides.make, seq.params, seq.stop_ids, output)
        else:
            return False
        self.pending[seq] = wake

        def note_done(_: object) -> None:
            self._done.put((seq, part))
            wake()

        part.add_done_callback(note_done)
        return True

    def take_done(self) -> Iterator[tuple[Sequence, BaseException | None]]:
        """The sequences that have all they need, or have failed, since the last call."""
        while not self._done.empty():
            seq, part = self._done.get()
            if (wake := self.pending.pop(seq, None)) is None:
                continue
            if error := part.exception():
                yield seq, error
                continue
            if isinstance(result := part.result(), HeldAdapter):
                seq.adapter = result
            else:
                seq.guide = result
            if not self.start(seq, wake):
                yield seq, None
