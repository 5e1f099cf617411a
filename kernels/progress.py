"""How far a GPU has come in writing a step's KV, so that early layers can leave before it ends."""

from typing import NamedTuple

import torch

_PARTS = 4  # each costs the hosts on both sides of a transfer some work


class Milestone(NamedTuple):
    layer: int | None  # the first group is written below this layer; None: all groups, whole
    event: torch.cuda.Event | None  # None on a CPU, where what has been launched has ended

    @property
    def reached(self) -> bool:
        return self.event is None or self.event.query()  # type: ignore[no-untyped-call]

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()

    def hold_stream(self) -> None:
        """What this thread enqueues from now on waits for it."""
        if self.event is not None:
            self.event.wait()


class Progress:
    """Of the last work that the steps' thread has enqueued. Only that thread uses it."""

    def __init__(self, layers: range, device: torch.device) -> None:
        self._layers, self._on_gpu = layers, device.type == "cuda"
        self._passed: list[Milestone] = []

    def clear(self) -> None:
        """Call this before enqueueing anything new that writes KV."""
        self._passed = []

    def note_written(self, count: int) -> None:
        """Nothing more will be enqueued that writes the first `count` of this rank's layers."""
        total = len(self._layers)
        # The last layer goes by itself, because only its copy has little of the step to overlap.
        if self._on_gpu and (count % -(-total // _PARTS) == 0 or count >= total - 1):
            self._passed.append(Milestone(self._layers.start + count, _recorded_event()))

    def milestones(self) -> list[Milestone]:
        """In order. The last stands for all that has been enqueued."""
        return [*self._passed, Milestone(None, _recorded_event() if self._on_gpu else None)]


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record()
    return event
