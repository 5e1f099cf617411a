"""Runs an encoder's steps on one device. Nothing here waits for it; `PendingVectors` does."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.engine.execution.graphs import Bucket, Graphs
from baton.engine.execution.pending import Stopwatch
from baton.kernels.attention.packed import Bounds
from baton.kernels.attention.plan import Ints, expand
from baton.kernels.state.cache import staged
from baton.models.encoder import Encoder, PackedInputs
from baton.models.encoder_spec import EncoderSpec
from baton.models.heads.pooling import Pieces
from baton.models.heads.tasks import TaskHeads
from baton.proto.sampling import Pooling
from baton.proto.steps import PackedStep


@dataclass(frozen=True)
class _Batch:
    bucket: Bucket | None  # None for an eager step
    inputs: PackedInputs
    adapters: None = None
    has_mrope: bool = False


class PendingVectors:
    """A step that has been enqueued."""

    def __init__(self, device: torch.device) -> None:
        self.watch = Stopwatch(device)
        self.rows: dict[int, tuple[Tensor, slice]] = {}  # where each part's vectors are

    def ready(self) -> bool:
        return self.watch.ended()

    def result(self) -> tuple[list[bytes], float]:
        """The vectors of each of the step's parts, and the seconds that it took on the device."""
        seconds = self.watch.seconds()
        places = (self.rows[index] for index in range(len(self.rows)))
        return [vectors.numpy()[rows].tobytes() for vectors, rows in places], seconds


class PoolingRunner:
    def __init__(
        self, model: Encoder, spec: EncoderSpec, heads: TaskHeads, device: torch.device
    ) -> None:
        self.heads, self._device, self._padding_id = heads, device, spec.padding_id
        self.sizes: list[int] = []  # to which steps are padded; with none, they are not
        self.uses_graphs = False
        self._buffers: dict[int, Tensor] = {}  # by size, since a graph reads fixed addresses
        self._forward = Graphs().stage(lambda batch: model.forward(batch.inputs))

    @torch.inference_mode()
    def launch(self, step: PackedStep) -> PendingVectors:
        pending = PendingVectors(self._device)
        lengths = np.array([n for part in step.parts for n in part.lengths], np.int32)
        firsts = np.cumsum(lengths, dtype=np.int32) - lengths
        states = self._forward(self._batch(step, firsts, lengths))
        inputs = [len(part.lengths) for part in step.parts]
        skipped = np.repeat(np.array([part.skipped for part in step.parts], np.int32), inputs)
        for task in dict.fromkeys(part.task for part in step.parts):
            own = np.repeat([part.task == task for part in step.parts], inputs)
            head = self.heads.pooling[task]
            pieces = Pieces((firsts + skipped)[own], (lengths - skipped)[own], skipped[own])
            if head.modes:
                vectors = head.finish(head.totals(states, pieces), skipped[own], lengths[own])
            else:
                vectors = head.of_tokens(states, pieces)
            copied, start = vectors.to("cpu", non_blocking=True), 0
            for index, part in enumerate(step.parts):
                if part.task == task:
                    end = start + (len(part.lengths) if head.modes else _pooled_tokens(part))
                    pending.rows[index], start = (copied, slice(start, end)), end
        pending.watch.stop()
        return pending

    def _batch(self, step: PackedStep, firsts: Ints, lengths: Ints) -> _Batch:
        ids = np.frombuffer(step.tokens, np.int32)
        owners, offsets = expand(lengths)
        starts, positions = firsts[owners], offsets
        if (padding := self._padding_id) is not None:
            is_counted = ids != padding
            counted = np.cumsum(is_counted)
            positions = (counted - (counted - is_counted)[starts]) * is_counted + padding
        first_texts = np.array([n for p in step.parts for n in p.first_texts or p.lengths])
        columns = ids, positions, offsets >= first_texts[owners], starts, starts + lengths[owners]

        size = self.sizes[bisect_left(self.sizes, len(ids))] if self.sizes else len(ids)
        table = np.zeros((5, size), np.int32)
        table[:, : len(ids)] = columns
        # Each token of padding is an input of its own, which costs the least attention.
        table[3:, len(ids) :] = np.arange(len(ids), size) + np.array([[0], [1]])
        buffer = staged(table, self._device)
        if self.sizes:
            if size not in self._buffers:
                self._buffers[size] = torch.empty_like(buffer, device=self._device)
            buffer = self._buffers[size].copy_(buffer, non_blocking=True)
        inputs = PackedInputs(buffer[0], buffer[1], buffer[2], Bounds(buffer[3], buffer[4]))
        return _Batch(Bucket(size, 0) if self.uses_graphs else None, inputs)


def _pooled_tokens(part: Pooling) -> int:
    return sum(part.lengths) - part.skipped * len(part.lengths)


def padded_sizes(most: int) -> list[int]:
    """The sizes of steps on a GPU. From 1,024 tokens on, padding wastes at most a fifth."""
    sizes = [128]
    while sizes[-1] < most:
        sizes.append(sizes[-1] + max(2 ** sizes[-1].bit_length() // 8, 128))
    return sizes
