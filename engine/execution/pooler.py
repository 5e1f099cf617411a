"""Applies a decoder's pooling heads to the prompts of a step, which may come in chunks."""

from collections import defaultdict
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from baton.kernels.state.cache import upload
from baton.models.heads.pooling import Pieces
from baton.models.heads.tasks import TaskHeads
from baton.proto.sampling import Pooling, Task
from baton.proto.steps import NewRow, Span


class Pooler:
    def __init__(self, heads: TaskHeads) -> None:
        self._heads = heads.pooling
        self._asked: dict[int, Pooling] = {}  # by row
        # By row, for each chunk so far: its totals, or its tokens' vectors. Those go to the host at
        # once, because the pool leaves no room for them.
        self._parts: dict[int, list[Tensor]] = {}

    def start_rows(self, rows: list[NewRow]) -> None:
        """Starts pooling afresh for the new rows that ask for it.

        A prompt that pools all its tokens starts from the first, also after a preemption.
        """
        for new in rows:
            if new.params.embed:
                self._asked[new.row], self._parts[new.row] = new.params.pooling, []

    def add(self, spans: list[Span], firsts: list[int], states: Tensor) -> None:
        """Pools the spans that ask for it. `firsts` says where each begins in `states`."""
        by_task: dict[Task, list[tuple[int, int, int, int]]] = defaultdict(list)
        for span, first in zip(spans, firsts, strict=True):
            if not span.pools:
                continue
            start, asked = span.context - span.count, self._asked[span.row]
            if (skip := max(asked.skipped - start, 0)) < span.count:
                entry = span.row, first + skip, span.count - skip, start + skip
                by_task[asked.task].append(entry)
        for task, entries in by_task.items():
            rows, *columns = np.array(entries, np.int32).T.copy()
            head, pieces = self._heads[task], Pieces(*columns)
            if head.modes:
                parts = head.totals(states, pieces).unbind()
            else:
                vectors = head.of_tokens(states, pieces).to("cpu", non_blocking=True)
                parts = vectors.split_with_sizes(pieces.counts.tolist())
            for row, part in zip(rows.tolist(), parts, strict=True):
                self._parts[row].append(part)

    def finish(self, spans: list[Span], last_states: Tensor) -> dict[int, list[Tensor]]:
        """By sample, the vectors of the prompts that end in this step, on their way to the host."""
        by_task: dict[Task, dict[int, Span]] = defaultdict(dict)
        for span, end in zip(spans, accumulate(span.samples for span in spans), strict=True):
            if span.embeds:
                by_task[self._asked[span.row].task][end - span.samples] = span
        results: dict[int, list[Tensor]] = {}
        for task, ending in by_task.items():
            if not (head := self._heads[task]).modes:
                results |= {sample: self._parts.pop(span.row) for sample, span in ending.items()}
                continue
            if head.reads_all_tokens:
                totals = torch.stack([head.merge(self._parts.pop(s.row)) for s in ending.values()])
                ranges = [(self._asked[s.row].skipped, s.context) for s in ending.values()]
                vectors = head.finish(totals, *np.array(ranges).T)
            else:
                samples = upload(np.array(list(ending), np.int64), last_states.device)
                vectors = head.project(last_states.index_select(0, samples))
            copied = vectors.to("cpu", non_blocking=True)
            results |= {sample: [vector] for sample, vector in zip(ending, copied, strict=True)}
        return results
