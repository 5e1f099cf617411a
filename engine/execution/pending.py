"""A step that has been enqueued, and the copies that bring its results to the host."""

import time

import torch
from torch import Tensor

from baton.engine.execution.logprobs import Scores
from baton.engine.execution.routed_experts import PendingExperts
from baton.proto.steps import StepResult


class Stopwatch:
    """Times the work that is enqueued between its creation and `stop`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._end = self._mark()

    def stop(self) -> None:
        self._end = self._mark()

    def ended(self) -> bool:
        return isinstance(self._end, float) or self._end.query()

    def seconds(self) -> float:
        """Waits for the work, and returns its time. It spins: a sleep would delay every token."""
        if isinstance(self._start, float) or isinstance(self._end, float):
            return self._end - self._start  # type: ignore[operator]
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000

    def _mark(self) -> float | torch.Event:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event


class PendingStep:
    def __init__(self, device: torch.device) -> None:
        self.watch = Stopwatch(device)
        self.scores: list[tuple[Scores, dict[int, int]]] = []  # with top counts by sample
        self.experts: PendingExperts | None = None
        self.prompt_scores: list[tuple[int, Scores, int]] = []  # span, a slice of it, top count
        self.failures: dict[int, str] = {}
        self.embeddings: dict[int, list[Tensor]] = {}  # by sample, in pieces
        self._drafts: Tensor | None = None
        self._drawn: Tensor | None = None  # tokens, then counts

    def take_drafts(self, drafts: Tensor) -> None:
        self._drafts = drafts.to("cpu", non_blocking=True)
        self.watch.stop()

    def drafts(self) -> list[int]:
        """Waits for the draft tokens, but not for the forward pass. Call it before `steer`."""
        if self._drafts is None:
            return []
        self.watch.seconds()
        return self._drafts.tolist()

    def take(self, drawn: Tensor | None) -> None:
        self._drawn = None if drawn is None else drawn.to("cpu", non_blocking=True)
        self.watch.stop()

    def ready(self) -> bool:
        return self.watch.ended()

    def result(self) -> StepResult:
        seconds = self.watch.seconds()
        tokens, counts = ([], []) if self._drawn is None else self._drawn.tolist()
        result = StepResult(tokens, counts, seconds, failures=self.failures)
        for sample, pieces in self.embeddings.items():
            result.embeddings[sample] = b"".join(piece.numpy().tobytes() for piece in pieces)
        for scores, tops in self.scores:
            result.logprobs.update(zip(tops, scores.read(list(tops.values())), strict=True))
        if self.experts:
            result.experts = self.experts.read()
        for span, scores, top in self.prompt_scores:
            result.prompt_logprobs.setdefault(span, []).extend(scores.read([top] * len(scores)))
        return result
