"""Starts gateways and workers as forks of a process that has done their imports.

Imports are nine tenths of a tiny model's start. A fork is a child of the test, in the group and
with the output that it would have had otherwise, so signals and exit statuses are the real ones.
"""

import contextlib
import ctypes
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import weakref

from baton.services.common.flags import ENV_PREFIX
from baton.services.common.processes import ProcessGroup, python_module
from tests import ROOT

ENTER_NETWORK = ["nsenter", "--net", "--target"]  # then a process id, and a command to run there

_PRELOAD_SECONDS = 180
_PR_SET_CHILD_SUBREAPER = 36
# Variables that no import reads. A process with other values for any others needs another server.
_READ_LATE = (ENV_PREFIX, "PYTEST_", "PYTHONPATH", "TMPDIR", "UCX_", "GLOO_", "NCCL_")
_KINDS = {"gateway": "gateway"} | dict.fromkeys(["prefill", "decode", "both"], "worker")
_INITIAL_PATH = os.environ.get("PYTHONPATH", "")  # Baton's own dependencies may lie there

_lock = threading.Lock()


class ForkingGroup(ProcessGroup):
    """A process group that forks `python -m baton gateway` and the workers, and execs the rest."""

    def spawn(self, command, output, env=None):
        baton = python_module("baton")
        enters = command[: len(ENTER_NETWORK)] == ENTER_NETWORK
        network, *own = command[len(ENTER_NETWORK) :] if enters else [None, *command]
        words = own[len(baton) :]
        is_service = own[: len(baton)] == baton and words and words[0] in _KINDS
        if not is_service or sys.platform != "linux":
            return super().spawn(command, output, env)
        env = dict(os.environ if env is None else env)
        late = {name: env.pop(name) for name in list(env) if name.startswith(_READ_LATE)}
        request = {
            "words": ["baton", *words],
            "env": late,
            "folder": os.getcwd(),
            "network": network,
            "group": self._keeper.pid,
        }
        with _lock:
            pid = _server(_KINDS[words[0]], frozenset(env.items())).fork(request, output)
        self._members.append(_Adopted(command, pid))
        return self._members[-1]


class _Adopted(subprocess.Popen):
    """The `Popen` of a child that is running already."""

    def __init__(self, command, pid):
        self._adopted_pid = pid
        super().__init__(command)

    def _execute_child(self, *_):
        self.pid, self._child_created = self._adopted_pid, True


class _Server:
    def __init__(self, kind, env):
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.settimeout(_PRELOAD_SECONDS)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.support.fork_server", kind, str(theirs.fileno())],
                cwd=ROOT,
                # CUDA fails in a fork if an import has touched it, so torch must ask NVML.
                env=dict(env, PYTHONPATH=_INITIAL_PATH, PYTORCH_NVML_BASED_CUDA_CHECK="1"),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        weakref.finalize(self, _end, process, self._channel, self._log)
        self._receive()  # it has done its imports

    def fork(self, request, output):
        with _adopting_orphans():
            socket.send_fds(self._channel, [json.dumps(request).encode()], [output.fileno()])
            return int(self._receive())

    def _receive(self):
        if not (message := self._channel.recv(32)):
            self._log.seek(0)
            raise RuntimeError(f"the fork server has ended:\n{self._log.read().decode()}")
        return message


_server = functools.lru_cache(maxsize=6)(_Server)


def _end(process, *files):
    process.kill()
    process.wait(30)
    for file in files:
        file.close()


@contextlib.contextmanager
def _adopting_orphans():
    """Only for a moment, or every orphan of every test would stay here as a zombie."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
