"""How far a GPU has come in writing a step's KV, so that early layers can leave before it ends."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import torch

from baton.kernels.state.pool_layout import StateShard

_PARTS = 4  # each costs the hosts on both sides of a transfer some work


class Milestone(NamedTuple):
    layers: tuple[int, ...] | None  # each tensor is written below its layer; None: all, whole
    event: torch.cuda.Event | None  # None on a CPU, where what has been launched has ended

    @property
    def reached(self) -> bool:
        return self.event is None or self.event.query()  # type: ignore[no-untyped-call]

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()

    def hold_stream(self) -> None:
        """Makes the work that this thread enqueues from now on wait for the milestone."""
        if self.event is not None:
            self.event.wait()


class Progress:
    """Marks within the last enqueued step. Only the thread that launches steps uses it."""

    def __init__(self, shards: Sequence[StateShard], device: torch.device) -> None:
        self._shards, self._on_gpu = shards, device.type == "cuda"
        writers = sorted({layer for shard in shards for layer in shard.writers})
        part = -(-len(writers) // _PARTS) or 1
        # The last layer goes by itself, because only its copy has little of the step to overlap.
        self._marked = {*writers[part - 1 :: part], *writers[-2:]}
        self._passed: list[Milestone] = []

    def clear(self) -> None:
        """Forgets the marks. Call it before enqueueing anything new that writes KV."""
        self._passed = []

    def note_written(self, layer: int) -> None:
        """Records that the layers up to and including `layer` have enqueued their writes."""
        if self._on_gpu and layer in self._marked:
            ends = (each.layers.start + bisect_right(each.writers, layer) for each in self._shards)
            self._passed.append(Milestone(tuple(ends), _recorded_event()))

    def milestones(self) -> list[Milestone]:
        """The step's milestones in order. The last stands for all that has been enqueued."""
        return [*self._passed, Milestone(None, _recorded_event() if self._on_gpu else None)]


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record()
    return event
