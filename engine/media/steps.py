"""Adds media to a step: rows in place of placeholders' embeddings, and M-RoPE's positions."""

import numpy as np
import torch
from torch import Tensor

from baton.engine.execution.batch import Batch
from baton.engine.execution.rank import Rank
from baton.engine.media.spans import rope_shift
from baton.engine.media.tower_runner import TowerRunner
from baton.kernels.state.cache import slots_of, upload
from baton.models.model import Model
from baton.models.step import Step, StepMedia
from baton.proto.media import MEDIA_BLOCK_ROWS, SpanMedia
from baton.proto.steps import NewRow, Span


class MediaSteps:
    """Adds media to the steps of a model that has a tower.

    A step with a `Span.media` never uses a CUDA graph.
    """

    def __init__(self, rank: Rank, model: Model, towers: TowerRunner) -> None:
        self._model, self._towers, self._device = model, towers, rank.device
        self._host_shifts = np.zeros(rank.num_rows + 1, np.int32)
        self._mrope_rows = rank.mrope_rows
        # With M-RoPE, each row's `rope_shift`, at a fixed address for graphs to read.
        self._shifts: Tensor | None = None
        if towers.spec.mrope_axes:
            self._shifts = torch.zeros(rank.num_rows + 1, dtype=torch.int32, device=rank.device)

    def start_rows(self, rows: list[NewRow]) -> None:
        self._mrope_rows.difference_update(new.row for new in rows)
        self._mrope_rows.update(new.row for new in rows if any(item.grid for item in new.media))
        shifts = self._host_shifts.copy()
        shifts[[new.row for new in rows]] = [rope_shift(new.media) for new in rows]
        if self._shifts is not None and (shifts != self._host_shifts).any():
            self._host_shifts = shifts
            self._shifts.copy_(upload(shifts, self._device))

    def to_feed(self, spans: list[Span]) -> list[Span]:
        return spans

    def add_to(self, step: Step, batch: Batch, spans: list[Span]) -> None:
        if self._shifts is not None and batch.has_mrope:
            shifts = self._shifts.index_select(0, batch.token_rows)
            # The position of a row that has just ended is 0.
            step.rope_positions = shifts.add_(step.positions).clamp_(min=0)
        if batch.bucket is None:
            starts = zip(batch.spans.starts.tolist(), spans, strict=True)
            if media := {start: span.media for start, span in starts if span.media}:
                self._add_rows(step, media)
                self._add_positions(step, media)

    def _add_rows(self, step: Step, media: dict[int, SpanMedia]) -> None:
        places, slots, left = [], [], []
        for start, each in media.items():
            for part in each.slices:
                places.append(start + part.offset + np.arange(part.count, dtype=np.int64))
                rows = range(part.first_row, part.first_row + part.count)
                slots.append(slots_of(part.blocks, MEDIA_BLOCK_ROWS, rows))
                left.append(np.arange(part.count, 0, -1))
        if places:
            joined = np.stack([np.concatenate(each) for each in (places, slots, left)])
            lists = upload(joined, self._device)
            step.media = StepMedia(lists[0], self._towers.rows.index_select(0, lists[1]), lists[2])

    def _add_positions(self, step: Step, media: dict[int, SpanMedia]) -> None:
        if step.rope_positions is None:
            return
        positions = step.rope_positions.long().repeat(3, 1)
        for start, each in media.items():
            if each.positions:
                own = upload(np.array(each.positions, np.int64), self._device)
                positions[:, start : start + own.shape[1]] = own
        # The kernels then find each token's angles in a table of this step's own.
        step.rotations = self._model.mrope_rotations(positions, self._towers.spec.mrope_axes)
        step.rope_positions = torch.arange(
            positions.shape[1], dtype=step.positions.dtype, device=self._device
        )
