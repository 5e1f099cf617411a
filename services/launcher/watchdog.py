"""Detects a frozen child by its heartbeat file."""

import contextlib
import time
from pathlib import Path

import psutil

# A longer gap between two checks means that the launcher was paused, as when a laptop sleeps. The
# child was most likely paused too, so only this much of the gap counts as silence.
_LONGEST_GAP_SECONDS = 1.0


class Watchdog:
    """Watches one process. A restarted child needs a new one."""

    def __init__(self, pid: int, heartbeat: Path) -> None:
        self._process, self._heartbeat = psutil.Process(pid), heartbeat
        self._last_beat: int | None = None
        self._checked, self._silent = time.monotonic(), 0.0

    def silent_seconds(self) -> float:
        """Seconds since the last sign of life. Call it more than once a second."""
        earlier, self._checked = self._checked, time.monotonic()
        self._silent += min(self._checked - earlier, _LONGEST_GAP_SECONDS)
        if self._shows_life():
            self._silent = 0.0
        return self._silent

    def kill(self) -> None:
        """Kills the process and its descendants: a frozen rank would keep its card's memory."""
        for process in (*self._process.children(recursive=True), self._process):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _shows_life(self) -> bool:
        try:
            earlier, self._last_beat = self._last_beat, self._heartbeat.stat().st_mtime_ns
        except FileNotFoundError:  # the child is loading, for which there is no limit
            return self._process.status() != psutil.STATUS_STOPPED
        return self._last_beat != earlier
