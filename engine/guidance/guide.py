"""Which tokens may come next. A mask has one bit a token, and is rebuilt from the tokens alone."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.engine.guidance.grammar import Grammar
from baton.engine.guidance.thinking import ThoughtCloser
from baton.proto.sampling import Ban

# Most masks take less time than handing them to a thread would. A grammar that has lately taken
# over INLINE_SECONDS makes them on a thread, and a step waits PATIENCE_SECONDS for them.
INLINE_SECONDS, PATIENCE_SECONDS = 0.0005, 0.002
_FADE = 0.9

_threads = ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 2), "masks")

Mask = NDArray[np.uint8]  # bit `id % 8` of byte `id // 8` allows a token; whole 32-bit words


def mask_of(tokens: tuple[int, ...] | None, vocab_size: int) -> Mask:
    """The mask that allows `tokens`, or the whole vocabulary if that is None."""
    allowed = np.zeros(-(-vocab_size // 32) * 32, bool)
    allowed[slice(vocab_size) if tokens is None else list(tokens)] = True
    return np.packbits(allowed, bitorder="little")


class _Made(NamedTuple):
    position: int
    drafts: list[int]
    masks: list[Mask]


@dataclass
class Guide:
    """Makes the masks of one sequence, from its grammar, bans, allowed tokens and budget."""

    allowed: Mask
    bans: tuple[Ban, ...]
    stop_ids: tuple[int, ...]
    grammar: Grammar | None
    closer: ThoughtCloser | None = None
    _mask_seconds: float = 0  # the mean time of its last masks
    _read: int = 0  # output tokens that the grammar has consumed
    _peak_seconds: float = 0
    _made: _Made | None = None
    _job: Future[None] | None = None  # until it is done, only its thread uses the guide

    def copy(self) -> "Guide":
        return replace(self, grammar=self.grammar and self.grammar.copy())

    @property
    def error(self) -> str:
        """The message for a client whose mask allows no token."""
        if self.grammar and self.grammar.error:
            return f"the grammar failed: {self.grammar.error.splitlines()[0][:300]}"
        return "its constraints leave no token to choose"

    def drafts_in_time(self, count: int) -> int:
        """Lowers `count` to the number of drafts whose masks can be made while a step waits."""
        if not self._mask_seconds:
            return count
        return min(count, int(PATIENCE_SECONDS / self._mask_seconds) - 1)

    def begin(self, output: list[int], drafts: list[int]) -> Future[None] | None:
        """Makes the masks for `output` and `drafts`, or starts a job for that and returns it."""
        if self._is_busy() or self.masks(output, drafts):
            return None
        if self._peak_seconds < INLINE_SECONDS:
            self._make(output, drafts)
        else:
            self._job = _threads.submit(self._make, output, drafts)
        return self._job

    def complete(self, output: list[int]) -> None:
        """Makes the next token's mask on this thread. The parser's limits bound the time."""
        if self._job:
            self._job.result()
        if not self.masks(output, []):
            self._make(output, [])

    def masks(self, output: list[int], drafts: list[int]) -> list[Mask]:
        """The masks for the next token, and for the one after each draft that could be accepted.

        The list is empty while they are still being made.
        """
        if self._is_busy() or not (made := self._made) or made.position != len(output):
            return []
        return made.masks if made.drafts[: len(drafts)] == drafts else []

    def _is_busy(self) -> bool:
        if self._job and self._job.done():
            self._job.result()  # to raise what it raised
            self._job = None
        return self._job is not None

    def _make(self, output: list[int], drafts: list[int]) -> None:
        started, grammar = time.perf_counter(), self.grammar
        if grammar:
            for token in output[self._read :]:
                grammar.consume(token)
            self._read = len(output)
        masks = [self._mask(output)]
        for count, draft in enumerate(drafts, 1):
            if draft in self.stop_ids or not masks[-1][draft // 8] >> draft % 8 & 1:
                break
            if grammar:
                grammar.consume(draft)
            masks.append(self._mask(output + drafts[:count]))
        if grammar:
            grammar.take_back(len(masks) - 1)
            seconds = time.perf_counter() - started
            self._peak_seconds = max(seconds, self._peak_seconds * _FADE)
            self._mask_seconds = seconds / len(masks)
        self._made = _Made(len(output), drafts, masks)

    def _mask(self, output: list[int]) -> Mask:
        mask, bans = self.allowed.copy(), self.bans
        if self.closer and (forced := self.closer.forced_token(output)) is not None:
            mask, bans = mask_of((forced,), 8 * len(mask)), ()
        if self.grammar:
            self.grammar.restrict(mask)
        for ban in bans:
            *lead, last = ban.tokens
            applies = ban.start <= len(output) and (ban.end is None or len(output) < ban.end)
            if applies and (not lead or output[-len(lead) :] == lead):
                mask[last // 8] &= 0xFF ^ (1 << last % 8)
        return mask
