"""Runs the services as children: relays their logs, restarts dead or frozen ones, stops them."""

import contextlib
import logging
import math
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Self

from baton.proto.errors import SetupError
from baton.services.common.processes import Process, ProcessGroup
from baton.services.launcher.watchdog import Watchdog

STOP_SECONDS = 10
SAVE_SECONDS = 60
FROZEN_SECONDS = 60  # longer than a stream waits for a paused worker
RESTART_DELAYS = (0.5, 2, 8)  # seconds before each consecutive restart; after the last it gives up
STABLE_SECONDS = 600  # a child that runs for this long has its count of restarts reset

_log = logging.getLogger(__name__)


class EndedEarlyError(SetupError):
    """A child exited before the cluster was ready."""

    def __init__(self, child: "Child") -> None:
        super().__init__(child.describe_end())
        self.status = child.process.returncode


class Child:
    """One service's process, across its restarts."""

    def __init__(
        self, name: str, command: Sequence[str], env: Mapping[str, str], *, quiet: bool = False
    ) -> None:
        self.name, self.env = name, dict(env)
        self.needs: Child | None = None  # must be running when this child starts, but not after
        self.heartbeat: Path | None = None  # None turns off the check for a freeze
        self.saves = False  # True if it writes its data at SIGTERM, once the others have stopped
        self.is_retired = False  # True has it drained, and not restarted
        self._command, self._quiet = command, quiet
        self._restarts = 0

    def start(self, group: ProcessGroup) -> None:
        if self.heartbeat:
            self.heartbeat.unlink(missing_ok=True)  # left by the previous run
        self.process = group.spawn(self._command, subprocess.PIPE, self.env)
        self._watchdog = Watchdog(self.process.pid, self.heartbeat) if self.heartbeat else None
        self._was_frozen = False
        _log.info("started %s, pid %d", self.name, self.process.pid)
        self._started = time.monotonic()
        self._drain_at = math.inf
        self._kill_at: float | None = None
        self._last_line = b""
        self._relay = threading.Thread(target=self._relay_lines, daemon=True)
        self._relay.start()

    @property
    def runs(self) -> bool:
        return self.process.poll() is None

    @property
    def has_loaded(self) -> bool:
        return self.runs and self.heartbeat is not None and self.heartbeat.exists()

    def kill_if_frozen(self) -> None:
        """Kills the child if it has been silent for too long. Call it often."""
        if self._watchdog and self._watchdog.silent_seconds() > FROZEN_SECONDS:
            self._was_frozen = True
            self._watchdog.kill()

    def wind_down(self, delay: float, seconds: float) -> None:
        """Sends SIGTERM after `delay`, and SIGKILL `seconds` later. Call it often."""
        now = time.monotonic()
        self._drain_at = min(self._drain_at, now + delay)
        if now >= self._drain_at and self._kill_at is None:
            self._kill_at = now + seconds
            self.process.terminate()
        elif self._kill_at is not None and now > self._kill_at:
            self.process.kill()

    def restart_delay(self) -> float | None:
        """Counts a restart and returns the seconds to wait first, or None if none is left.

        A clean exit, as after a drain, does not count.
        """
        if self.process.returncode == 0:
            return 0
        if time.monotonic() - self._started > STABLE_SECONDS:
            self._restarts = 0
        if self._restarts == len(RESTART_DELAYS):
            return None
        self._restarts += 1
        return RESTART_DELAYS[self._restarts - 1]

    def flush(self) -> None:
        self._relay.join(timeout=1)  # one of the child's own children may still hold the pipe

    def describe_end(self) -> str:
        self.flush()
        status = self.process.returncode
        if self._was_frozen:
            return f"{self.name} was killed, having been frozen for {FROZEN_SECONDS:g} s"
        if status < 0:
            return f"{self.name} was killed by signal {-status} ({signal.strsignal(-status)})"
        if status == 0:
            return f"{self.name} has stopped"
        words = self._last_line.decode(errors="replace").removeprefix("error: ")
        return f"{self.name} exited with status {status}: {words}"

    def _relay_lines(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                self._last_line = line.strip() or self._last_line
                if not self._quiet:
                    # Keep reading when the terminal is gone, or the child would block.
                    with contextlib.suppress(OSError):
                        sys.stderr.buffer.write(b"[%s] %s\n" % (self.name.encode(), line.rstrip()))
                        sys.stderr.buffer.flush()


class Supervisor:
    """A context manager that owns the children.

    On exit it asks them to stop, and kills them at a deadline or at a second signal.
    """

    def __init__(self, drain_seconds: float = 0, failover_seconds: float = 0) -> None:
        """`failover_seconds` is the time to take over a dead worker's requests before a drain."""
        self._drain_seconds, self._failover_seconds = drain_seconds, failover_seconds

    def __enter__(self) -> Self:
        self._group = ProcessGroup()
        self._children: list[Child] = []
        self._signals: list[int] = []
        self._serving = False
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        self._handlers = {number: signal.signal(number, self._note_signal) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        _log.info("stopping")
        # Redis and the holders must outlast the workers, which use both until they exit.
        needed = {"redis", *(child.needs.name for child in self._children if child.needs)}
        services = [child.process for child in self._children if child.name not in needed]
        # SIGTERM lets requests finish, and ends a starting service without a traceback.
        drain = self._serving and self._signals[:1] == [signal.SIGTERM]
        for process in services:
            process.send_signal(signal.SIGINT if self._serving and not drain else signal.SIGTERM)
        self._wait_for(services, STOP_SECONDS + (self._drain_seconds if drain else 0), signals=2)
        savers = [child.process for child in self._children if child.saves and child.runs]
        for process in savers:
            process.terminate()
        self._wait_for(savers, SAVE_SECONDS, signals=max(len(self._signals), 1) + 1)
        self._group.close()
        for child in self._children:
            child.flush()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def start(self, child: Child) -> Child:
        child.start(self._group)
        self._children.append(child)
        return child

    def keeps(self, child: Child) -> bool:
        """False once the child has ended for good."""
        return child in self._children

    def dismiss(self, children: Sequence[Child]) -> None:
        """Kills children that serve no requests yet, and waits until their memory is free."""
        for child in children:
            self._children.remove(child)
            child.process.kill()
        for child in children:
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver
                child.process.wait(STOP_SECONDS)

    def wait_until(self, ready: Callable[[], bool]) -> bool:
        """Waits until `ready()`, or returns False at a stop signal.

        Raises EndedEarlyError if a child exits, since a restart would only fail in the same way.
        """
        while not self._signals:
            for child in self._children:
                if not child.runs:
                    raise EndedEarlyError(child)
                child.kill_if_frozen()
            if ready():
                return True
            time.sleep(0.1)
        return False

    def keep_alive(
        self, *kinds: Collection[Child], poll: Callable[[], None] = lambda: None
    ) -> None:
        """Restarts children until a stop signal comes, and calls `poll` before each round.

        Raises SetupError when all children of one of the `kinds` have used up their restarts.
        """
        self._serving = True
        due: dict[Child, float] = {}
        while not self._signals:
            poll()
            for child in list(self._children):
                if child.is_retired:
                    self._retire(child)
                    continue
                if child.runs:
                    child.kill_if_frozen()
                    continue
                users = [other for other in self._children if other.needs is child]
                if serving := [other for other in users if other.runs]:
                    # A dead holder's workers keep its memory allocated, so it cannot restart yet.
                    # Once one of them has died too, drain the rest, so that all can restart.
                    for other in serving if len(serving) < len(users) else ():
                        other.wind_down(self._failover_seconds, self._drain_seconds + STOP_SECONDS)
                elif child in due:
                    if time.monotonic() >= due[child] and (not child.needs or child.needs.runs):
                        del due[child]
                        child.start(self._group)
                elif (delay := child.restart_delay()) is not None:
                    _log.warning("%s; restarting it in %g s", child.describe_end(), delay)
                    due[child] = time.monotonic() + delay
                else:
                    self._children.remove(child)
                    if any(set(kind).isdisjoint(self._children) for kind in kinds):
                        raise SetupError(f"{child.describe_end()}; nothing is left to do its job")
                    _log.warning("%s; the others serve on without it", child.describe_end())
            time.sleep(0.2)

    def _retire(self, child: Child) -> None:
        if child.runs:
            child.wind_down(0, self._drain_seconds + STOP_SECONDS)
        else:
            _log.info("%s has left", child.name)
            self._children.remove(child)

    def _wait_for(self, processes: Sequence[Process], seconds: float, *, signals: int) -> None:
        """Waits until `processes` have ended, or `seconds`, or for that many signals in all."""
        deadline = time.monotonic() + seconds
        while len(self._signals) < signals and time.monotonic() < deadline:
            if all(process.poll() is not None for process in processes):
                break
            time.sleep(0.02)

    def _note_signal(self, number: int, _: object) -> None:
        self._signals.append(number)
