"""Child processes that cannot outlive their parent."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

Process = subprocess.Popen[bytes]

# The script of the shell that leads the group. Its input ends when the parent closes the pipe or
# dies, even by SIGKILL. It then kills the whole group, grandchildren included. It ignores SIGHUP,
# which the kernel sends to an orphaned group that has a stopped member.
_KEEPER = "trap '' HUP INT TERM; read -r line; kill -s KILL 0"


class ProcessGroup:
    """Children in a process group of their own, which dies with this process.

    They get no signals from the terminal, so the parent can stop them in order.
    """

    def __init__(self) -> None:
        self._members: list[Process] = []
        self._keeper = subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER], stdin=subprocess.PIPE, process_group=0
        )

    def spawn(
        self, command: Sequence[str], output: int | IO[bytes], env: Mapping[str, str] | None = None
    ) -> Process:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=self._keeper.pid,
        )
        self._members.append(process)
        return process

    def close(self) -> None:
        """Kill whatever still runs."""
        # A line, since the pipe does not end while a fork of this process has a copy of it.
        self._keeper.communicate(b"\n", timeout=10)
        for process in self._members:
            process.kill()  # in case someone has killed the keeper
        for process in self._members:
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver
                process.wait(10)


def python_module(name: str) -> list[str]:
    """The command that runs a module of this same copy of Baton."""
    # -P keeps the working directory's files from shadowing imports, unless Baton came from there.
    from_here = Path(__file__).parents[3] == Path.cwd()
    return [sys.executable, *([] if from_here else ["-P"]), "-m", name]


def free_port(host: str = "127.0.0.1", port: int = 0) -> int:
    """Checks that `port` is free, or for 0 finds a free port, and returns it. Raises OSError."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as server:
        return int(server.getsockname()[1])
