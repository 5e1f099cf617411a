"""Leaves a shared card to the prefill worker while many requests wait for their prompts.

A card gives each busy process half of its time, however few requests that process serves.
"""

import time

_LEAST_WAITING = 4
_PAUSE_SECONDS = 0.028  # about what prompts get of a step in a busy worker that does both


class Pacer:
    def __init__(self) -> None:
        self._resume_at = 0.0

    def note_step(self, decoding: int, waiting: int) -> None:
        """`waiting` counts the requests whose prompts another process computes on this card."""
        if waiting >= max(_LEAST_WAITING, decoding / 8):
            self._resume_at = time.monotonic() + _PAUSE_SECONDS

    @property
    def pause(self) -> float:
        """Seconds until the next step may start."""
        return max(self._resume_at - time.monotonic(), 0)
