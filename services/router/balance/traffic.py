"""Counts what clients ask of a gateway, and how often they wait too long. It has no clock."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from operator import sub
from typing import NamedTuple

from msgspec import Struct


class Targets(NamedTuple):
    """The objectives of a request, in seconds."""

    ttft: float
    gap: float  # the longest pause within an answer


class Prompts(Struct, array_like=True):
    """Sums over prompts that have about equally many tokens to compute."""

    count: int = 0
    computed: int = 0
    tokens: int = 0  # the cached ones too


class Tally(Struct):
    """A stretch of traffic. Gateways exchange these, so new fields need defaults."""

    prompts: dict[int, Prompts] = {}  # of the requests that arrived, by half-octave of length
    starts: int = 0  # requests that got their first token
    outputs: int = 0  # each is one step of one sequence, whatever the drafts
    keys: int = 0  # the contexts of those steps, added up
    misses: int = 0  # requests that were refused, or broke an objective

    @property
    def requests(self) -> int:
        return sum(each.count for each in self.prompts.values())

    def add_prompts(self, length: int, more: Prompts) -> None:
        sums = self.prompts.setdefault(length, Prompts())
        sums.count += more.count
        sums.computed += more.computed
        sums.tokens += more.tokens

    @classmethod
    def of(cls, parts: Iterable["Tally"]) -> "Tally":
        whole = cls()
        for part in parts:
            whole.starts += part.starts
            whole.outputs += part.outputs
            whole.keys += part.keys
            whole.misses += part.misses
            for length, prompts in part.prompts.items():
                whole.add_prompts(length, prompts)
        return whole


class Traffic:
    def __init__(self, targets: Targets) -> None:
        self.targets, self.tally = targets, Tally()
        self._waiting: deque[Watch] = deque()  # in order of arrival, while a first token may be due

    def arrive(self, tokens: int, computed: int, now: float) -> "Watch":
        """Counts a request whose prompt has `tokens`, of which `computed` are not cached."""
        length = round(2 * math.log2(max(computed, 1)))
        self.tally.add_prompts(length, Prompts(1, computed, tokens))
        self._waiting.append(Watch(self, now))
        return self._waiting[-1]

    def take(self, now: float) -> Tally:
        """The traffic since the last call. A request has missed as soon as it is overdue."""
        while self._waiting and self._waiting[0].first_due < now:
            if (watch := self._waiting.popleft()).is_waiting:
                watch.miss()
        tally, self.tally = self.tally, Tally()
        return tally


class Watch:
    """Follows one request's outputs. It counts as a miss once at most."""

    def __init__(self, traffic: Traffic, now: float) -> None:
        self._traffic, self.is_waiting = traffic, True
        self.first_due = self._due = now + traffic.targets.ttft

    def note(self, times: Sequence[float], context: int) -> None:
        """Counts outputs that came at these times, after about `context` tokens."""
        tally, gap = self._traffic.tally, self._traffic.targets.gap
        tally.starts += self.is_waiting
        tally.outputs += len(times)
        tally.keys += len(times) * context
        self.is_waiting = False
        if self._due == math.inf:
            return
        if times[0] > self._due or max(map(sub, times[1:], times), default=0) > gap:
            self.miss()
        else:
            self._due = times[-1] + gap

    def cancel(self, now: float) -> None:
        """The client has gone. That is a miss only if its first token was overdue."""
        if self.is_waiting and now > self.first_due:
            self.miss()
        self.is_waiting = False

    def miss(self) -> None:
        self._traffic.tally.misses += self._due < math.inf
        self._due = math.inf
