"""Measures for how long a child has shown no sign of life."""

import contextlib
import time
from pathlib import Path

import psutil

# A longer gap between two checks is a pause of the launcher, as in a laptop's sleep. The child
# has then most likely been paused too, so the rest of the gap does not count against it.
_LONGEST_GAP_SECONDS = 1.0


class Watchdog:
    """For one life of one process."""

    def __init__(self, pid: int, heartbeat: Path) -> None:
        self._process, self._heartbeat = psutil.Process(pid), heartbeat
        self._last_beat: int | None = None
        self._checked, self._silent = time.monotonic(), 0.0

    def silent_seconds(self) -> float:
        """Call it more than once a second."""
        earlier, self._checked = self._checked, time.monotonic()
        self._silent += min(self._checked - earlier, _LONGEST_GAP_SECONDS)
        if self._has_lived():
            self._silent = 0.0
        return self._silent

    def kill(self) -> None:
        """Kills the process and its descendants: a frozen rank would keep its card's memory."""
        for process in (*self._process.children(recursive=True), self._process):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _has_lived(self) -> bool:
        try:
            earlier, self._last_beat = self._last_beat, self._heartbeat.stat().st_mtime_ns
        except FileNotFoundError:  # it is loading, which may take any time
            return self._process.status() != psutil.STATUS_STOPPED
        return self._last_beat != earlier
