"""The token budget of a step, and how prompts are cut into chunks to fit it. No tensors."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

from baton.engine.media.spans import run_around
from baton.engine.scheduling.queues import RequestQueues
from baton.engine.scheduling.sequence import Sequence
from baton.engine.scheduling.step_meter import TILE_TOKENS, StepSize, step_seconds
from baton.proto.control import Rates

TOKEN_UNIT = 256  # matrix products are fastest at multiples of this
# The prompt work that a step usually takes on while others wait for their next token.
_SECONDS_BESIDE_DECODES = 0.020
_DECODES_A_QUARTER = 64  # this many decodes lengthen a step with prompts by a quarter
_LIGHT_STEPS = 16  # with less prompt work than this many usual steps, even gaps matter most
_LIGHT_SHARE = 9 / 16  # of a usual step, that a small batch then takes on
_EFFICIENT_TOKENS = 2 * TOKEN_UNIT  # with fewer, a step spends much of its time on reading weights
_CALM_STEPS = 24  # steps do not grow for up to this many
_QUEUE_STEPS = 8  # steps grow so that at most this many get through the prompts beyond that
_SHARE_OF_SPARE_TIME = 0.75  # within a gap, that a step is planned to take, since predictions err
_PREFILL_STEPS = 4  # usual steps, that a prefill worker takes on beside answers from its last role
_OVERTAKING_RATIO = 4  # how many times shorter a prompt must be, to go ahead of the oldest


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The limits on the size of one step."""

    tokens: int
    samples: int  # at least one for each row, and one request's choices
    # Beside decodes, a step is kept short. Its tokens then count by their predicted time: one at
    # the position `attention_parity` takes twice as long as one at the start.
    tokens_beside_decodes: int
    attention_parity: int
    full_prompt_step: float = 0  # the seconds of a prompt of `tokens` at start-up. 0 on a CPU
    decode_steps: int | None = None
    stages: int = 1  # of a pipeline
    # True if a picture's tokens attend both ways, so that no chunk may end inside a run of them.
    # One that the step has no room for begins the next, which may then exceed `tokens`.
    keeps_runs_whole: bool = False


def usual_step(rate: float) -> int:
    """`Budget.tokens_beside_decodes` for a GPU that computes `rate` prompt tokens a second."""
    return max(_in_units(rate * _SECONDS_BESIDE_DECODES), TOKEN_UNIT)


def short_step(usual: int, decodes: int) -> int:
    """The size of a step with prompts and decodes while few prompts wait."""
    # A large batch has long steps anyway, and needs more prompts a step to stay full.
    return usual + _in_units(usual * (decodes // _DECODES_A_QUARTER) / 4)


class GapLimit(NamedTuple):
    """The longest that a step with these decodes should take."""

    seconds: float
    rates: Rates
    decodes: float
    keys: float  # their contexts, added up

    def for_prompts(self, start: int) -> float:
        """The seconds that prompts may add to the step, if the first goes on from `start`.

        There is no limit until steps have been measured, or if even one tile would break it: small
        steps would then only slow the prompts.
        """
        least = self._least_step(start)
        if not self.rates.prompt_token or least > self.seconds:
            return math.inf
        return self.cost(start, TILE_TOKENS) + (self.seconds - least) * _SHARE_OF_SPARE_TIME

    @property
    def is_cheap(self) -> bool:
        """True if this limit is at least twice the shortest step with a prompt."""
        return 2 * max(self._least_step(0), self.rates.least_prompt_step) <= self.seconds

    def cost(self, start: int, count: int) -> float:
        """The seconds that a chunk adds."""
        return count * (self.rates.prompt_token + self.rates.prompt_pair * (start + count / 2))

    def fitting(self, seconds: float, start: int, count: int, before: int) -> int:
        """How many of a chunk's tokens fit in `seconds`, after `before` others in the step."""
        if self.cost(start, count) <= seconds:
            return count
        fit = bisect_right(range(1, count), seconds, key=partial(self.cost, start))
        beyond_tile = (before + fit) % TILE_TOKENS
        return fit - beyond_tile if beyond_tile < fit / 2 else fit

    def _least_step(self, start: int) -> float:
        pairs = TILE_TOKENS * (start + TILE_TOKENS / 2)
        size = StepSize(round(self.decodes), self.keys, TILE_TOKENS, pairs)
        return step_seconds(self.rates, size)


class Chunker:
    """Chunked prefill: decides how many tokens of which prompts go into a step."""

    def __init__(self, queues: RequestQueues, budget: Budget) -> None:
        self._queues, self._budget = queues, budget
        self.turned_to_prefill = False
        self._overtook = False  # in the last step with prompts
        self._peak_queued = self._overtaken = 0  # in tokens, since there last were no prompts

    def cut(self, decodes: int, limit: GapLimit | None = None) -> Iterator[tuple[Sequence, int]]:
        """The prompts of the next step, each with its number of tokens."""
        budget, prompts = self._budget, [seq for seq in self._queues.running if seq.prompt_ready]
        if not prompts:
            self._peak_queued = self._overtaken = 0
            return
        tokens, samples, time = budget.tokens - decodes, budget.samples - decodes, 0.0
        oldest = prompts[0]
        if decodes:
            # Steps that shrank with the queue would make its last prompt wait longest.
            self._peak_queued = max(self._peak_queued, self._queued(prompts))
            is_light = self._is_light(oldest, decodes, limit)
            whole = self._step_tokens(decodes, is_light)
            if self.turned_to_prefill and oldest.hands_over:
                # A whole fleet's prompts must not queue for the few answers that are left here.
                whole = max(whole, _PREFILL_STEPS * budget.tokens_beside_decodes)
                limit = limit if limit and limit.is_cheap else None
            prompts, time = self._ordered(prompts, is_light), max(whole - decodes, whole / 2)
        spare = limit.for_prompts(len(prompts[0].tokens) - prompts[0].prompt_left) if limit else 0
        for seq in prompts:
            start = len(seq.tokens) - (left := seq.prompt_left)
            most = next((end - start for end in seq.block_table.chunk_ends if end > start), left)
            most = min(most, seq.prompt_ready)
            count = min(most, tokens)
            if decodes:
                weight = 1 + start / budget.attention_parity
                if (affordable := int(time / weight)) < count:
                    affordable = _filling(affordable, budget.tokens - tokens)
                count = min(count, max(affordable, 1) if seq is prompts[0] else affordable)
                if limit and count > 0:
                    count = limit.fitting(spare, start, count, budget.tokens - tokens)
                    spare -= limit.cost(start, count)
                time -= count * weight
            if (
                budget.keeps_runs_whole
                and count > 0
                and (run := run_around(seq.items, start + count))
            ):
                begins_step = run.start <= start and seq is prompts[0]
                count = (run.stop if begins_step else run.start) - start
            tokens, samples = tokens - count, samples - (count == left) * (1 + len(seq.forks))
            if count <= 0 or samples < 0:
                return
            if decodes and self._overtook and seq is not oldest:
                self._overtaken += count
            yield seq, count
            if count < most:  # another prompt would begin a new tile
                return

    def _queued(self, prompts: list[Sequence]) -> int:
        """The prompt tokens that wait, counted only as far as they can change a step."""
        usual, most = self._budget.tokens_beside_decodes, self._budget.tokens
        waiting = map(self._queues.tokens_to_compute, self._queues.waiting)
        queued = 0
        for tokens in chain((seq.prompt_left for seq in prompts), waiting):
            queued += min(tokens, most)  # one very long prompt is no queue
            if queued >= _CALM_STEPS * usual + _QUEUE_STEPS * most:
                break
        return queued

    def _is_light(self, oldest: Sequence, decodes: int, limit: GapLimit | None) -> bool:
        """Whether the load leaves room for the most even gaps, and no limit says what will do."""
        is_short = self._peak_queued < _LIGHT_STEPS * self._budget.tokens_beside_decodes
        start = len(oldest.tokens) - oldest.prompt_left
        has_limit = limit is not None and limit.for_prompts(start) < math.inf
        return is_short and decodes < _DECODES_A_QUARTER and not has_limit

    def _step_tokens(self, decodes: int, is_light: bool) -> int:
        """The size of a step with decodes: short for even gaps, and longer as the queue grows."""
        usual = self._budget.tokens_beside_decodes
        if is_light:
            return max(int(usual * _LIGHT_SHARE), min(usual, _EFFICIENT_TOKENS))
        backlog = self._peak_queued - _CALM_STEPS * usual
        # A large batch ends several requests a step, and its queue stands until steps keep up.
        steps = max(_QUEUE_STEPS >> decodes // _DECODES_A_QUARTER, 1)
        return max(short_step(usual, decodes), _in_units(backlog / steps))

    def _ordered(self, prompts: list[Sequence], is_light: bool) -> list[Sequence]:
        """Orders the prompts. In every other step, short ones go ahead of the oldest.

        Light steps already slow a long prompt, so then only a usual step's tokens may do so,
        unless they are more urgent.
        """
        oldest, most_urgent = prompts[0], min(seq.params.priority for seq in prompts)

        def overtakes(seq: Sequence) -> bool:
            is_short = seq.prompt_left * _OVERTAKING_RATIO < oldest.prompt_left
            return is_short and seq.params.priority == most_urgent

        is_spared = is_light and oldest.params.priority == most_urgent
        has_had_enough = is_spared and self._overtaken >= self._budget.tokens_beside_decodes
        self._overtook = not (self._overtook or has_had_enough) and any(map(overtakes, prompts))
        return sorted(prompts, key=overtakes, reverse=True) if self._overtook else prompts


def _in_units(tokens: float) -> int:
    return round(tokens / TOKEN_UNIT) * TOKEN_UNIT


def _filling(count: int, before: int) -> int:
    """Rounds `count` so that, after `before` tokens, the step ends on a whole tile."""
    if count < TILE_TOKENS:
        return count
    return round((before + count) / TILE_TOKENS) * TILE_TOKENS - before
