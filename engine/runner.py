"""Runs steps on one device. Nothing here waits for the device but `PendingStep.result`."""

import time

import numpy as np
import torch
from torch import Tensor

from baton.engine.batch import Batch, Batcher
from baton.engine.host_cache import HostCache
from baton.engine.logprobs import Scores
from baton.engine.rank import Rank
from baton.engine.speculation.drafter import Drafter
from baton.kernels.cache import slots_of, upload
from baton.models.decoder import Decoder
from baton.proto.steps import Moves, Span, StepPlan, StepResult

_SCORED_AT_ONCE = 256  # prompt tokens; their logits are as large as the vocabulary


class Stopwatch:
    """Times the work that is enqueued between its creation and `stop`."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._start = self._end = self._mark()

    def stop(self) -> None:
        self._end = self._mark()

    def ended(self) -> bool:
        return isinstance(self._end, float) or self._end.query()

    def seconds(self) -> float:
        """Waits for the end."""
        if isinstance(self._start, float) or isinstance(self._end, float):
            return self._end - self._start  # type: ignore[operator]
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000

    def _mark(self) -> float | torch.Event:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True, blocking=True)  # type: ignore[no-untyped-call]
        event.record()
        return event


class PendingStep:
    def __init__(self, device: torch.device) -> None:
        self.watch = Stopwatch(device)
        self._drawn: Tensor | None = None  # tokens, then counts
        self.scores: tuple[Scores, dict[int, int]] | None = None  # with top counts by sample
        self.prompt_scores: list[tuple[int, Scores, int]] = []  # span, a slice of it, top count

    def take(self, drawn: Tensor) -> None:
        self._drawn = drawn.to("cpu", non_blocking=True)

    def ready(self) -> bool:
        return self.watch.ended()

    def result(self) -> StepResult:
        seconds = self.watch.seconds()
        tokens, counts = ([], []) if self._drawn is None else self._drawn.tolist()
        result = StepResult(tokens, counts, seconds)
        if self.scores is not None:
            scores, tops = self.scores
            result.logprobs = dict(zip(tops, scores.read(list(tops.values())), strict=True))
        for span, scores, top in self.prompt_scores:
            result.prompt_logprobs.setdefault(span, []).extend(scores.read([top] * len(scores)))
        return result


class Runner:
    def __init__(self, rank: Rank, model: Decoder, drafter: Drafter) -> None:
        self.rank, self.drafter, self._model = rank, drafter, model
        self.host_cache = HostCache(rank, 0)
        self._batcher = Batcher(rank, model.spec)
        self._forward_stage = rank.graphs.stage(self._forward)
        self._sample_stage = rank.graphs.stage(self._sample)

    def move(self, moves: Moves) -> None:
        self.host_cache.move(moves)

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> PendingStep:
        pending = PendingStep(self.rank.device)
        if plan.spans:
            self.rank.table.apply(plan)
            self._copy_blocks(plan.copies)
            self._spans, self._batch = plan.spans, self._batcher.load(plan.spans)
        spans, batch = self._spans, self._batch

        self.drafter.propose(spans)
        if any(span.scored for span in spans):
            hidden = self._score_prompts(spans, batch, pending)
        else:
            hidden = self._forward_stage(batch)
        self.drafter.follow(spans)

        if any(span.logprobs is not None and span.choices for span in spans):
            pending.take(self._sample_and_score(spans, batch, hidden, pending))
        elif len(hidden):
            pending.take(self._sample_stage(batch, hidden))
        pending.watch.stop()
        return pending

    def _forward(self, batch: Batch) -> Tensor:
        """The final state for each sample."""
        if batch.bucket is not None:  # with no prompt in it, every token has one sample
            return self._states(batch, None)
        if self.drafter.reads_final_states:
            return self._states(batch, None).index_select(0, batch.keep)
        return self._states(batch, batch.keep)

    def _states(self, batch: Batch, keep: Tensor | None) -> Tensor:
        tokens = self._batcher.tokens(batch)
        final, tapped = self._model(tokens, self.rank.cache["target"], keep, self.drafter.taps)
        self.drafter.observe(tokens.slots, final, tapped)
        return final

    def _sample(self, batch: Batch, hidden: Tensor) -> Tensor:
        return self._draw(batch, self._model.unembed(hidden))

    def _draw(self, batch: Batch, logits: Tensor) -> Tensor:
        kernels, rows = self.rank.kernels, self.rank.table.rows
        tokens = kernels.sample(logits, rows, batch.samples)
        return torch.stack((tokens, kernels.accept(tokens, rows, batch.samples)))

    def _sample_and_score(
        self, spans: list[Span], batch: Batch, hidden: Tensor, pending: PendingStep
    ) -> Tensor:
        logits = self._model.unembed(hidden)
        drawn = self._draw(batch, logits)
        asked = (span.logprobs for span in spans for _ in range(span.samples))
        tops = {sample: top for sample, top in enumerate(asked) if top is not None}
        chosen = upload(np.array(list(tops)), self.rank.device)
        pending.scores = Scores(logits[chosen], drawn[0, chosen]), tops
        return drawn

    def _score_prompts(self, spans: list[Span], batch: Batch, pending: PendingStep) -> Tensor:
        states = self._states(batch, None)
        for index, (span, first) in enumerate(zip(spans, batch.spans.starts.tolist(), strict=True)):
            for start in range(0, len(span.scored), _SCORED_AT_ONCE):
                tokens = np.array(span.scored[start : start + _SCORED_AT_ONCE])
                logits = self._model.unembed(states.narrow(0, first + start, len(tokens)))
                scores = Scores(logits, upload(tokens, self.rank.device))
                pending.prompt_scores.append((index, scores, span.scored_top))
        return states.index_select(0, batch.keep)

    def _copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        if not copies:
            return
        rank, tokens = self.rank, range(len(copies) * self.rank.block_size)
        originals, targets = (
            upload(slots_of(blocks, rank.block_size, tokens), rank.device)
            for blocks in zip(*copies, strict=True)
        )
        for tensor in rank.cache.tensors:
            rank.kernels.copy_slots(tensor, originals, tensor, targets)
