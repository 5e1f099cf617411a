"""Starts the processes of `child.py`, and hands them work."""

import contextlib
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import msgspec

from baton.services.gateway.prompt.grammar import child

CHILDREN = 2
WAIT_SECONDS = 30  # for a child's answer, most of it in the queue

# A program that uses `baton.LLM` may have found Baton by a path that a new interpreter lacks.
_IMPORT_ROOT = str(Path(child.__file__).parents[child.__name__.count(".")])
_START = f"""
import sys
sys.path.insert(0, sys.argv[1])
import baton
del sys.path[0]
from {child.__name__} import serve
serve(sys.argv[2])
"""


class Answer(msgspec.Struct):
    """What a child says of a grammar or of a value."""

    grammar: str = ""
    exact: bool = True  # False if the grammar allows values that break a schema
    violation: str = ""  # how a value breaks its schema
    error: str = ""  # what is wrong with the grammar or the schema
    crashed: bool = False  # True if the child ended over it. Another attempt might end differently


class Children:
    """A few processes with one task. Each starts when first needed, and exits with its stdin."""

    def __init__(self, task: Literal["compile", "check"]) -> None:
        self._task = task
        self._threads = ThreadPoolExecutor(CHILDREN, f"grammar-{task}")
        self._children: dict[int, subprocess.Popen[bytes]] = {}  # by thread

    def submit(self, line: bytes) -> Future[Answer]:
        return self._threads.submit(self._ask, line)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for thread in list(self._children):
            self._end(thread)

    def _ask(self, line: bytes) -> Answer:
        thread = threading.get_ident()
        if thread in self._children and self._children[thread].poll() is not None:
            self._end(thread)
        if thread not in self._children:
            self._children[thread] = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, _IMPORT_ROOT, self._task],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # llguidance would quote the client's grammar there
                start_new_session=True,  # Ctrl-C is for the parent
            )
        process = self._children[thread]
        assert process.stdin is not None
        assert process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(line + b"\n")
            process.stdin.flush()
        if (answer := process.stdout.readline()).endswith(b"\n"):
            return msgspec.json.decode(answer, type=Answer)
        if self._end(thread) == -signal.SIGALRM:
            error = f"it took more than {child.SECONDS} s to {self._task}"
        else:
            error = f"it is too deep or too large to {self._task}"
        return Answer(error=error, crashed=True)

    def _end(self, thread: int) -> int:
        process = self._children.pop(thread)
        process.communicate()
        return process.returncode
