"""Compiles each new grammar once, in a child process."""

import asyncio
import contextlib
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from baton.proto.sampling import MAX_GRAMMAR_CHARACTERS
from baton.services.gateway.errors import ApiError, bad_field
from baton.services.gateway.prompt.grammar import child
from baton.services.gateway.prompt.grammar.rules import Part

CHILDREN = 2
CACHED_GRAMMARS = 256
WAIT_SECONDS = 30


class _Compiled(msgspec.Struct):
    grammar: str = ""
    error: str = ""
    cacheable: bool = True  # False if another attempt might end differently


class GrammarCompiler:
    """A cache of grammars over a few child processes.

    Use it on one event loop. A child starts when it is first needed, and exits when its stdin
    closes.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(CHILDREN, "grammar")
        self._children: dict[int, subprocess.Popen[bytes]] = {}  # by thread
        self._cache: OrderedDict[tuple[str, bytes], Future[_Compiled]] = OrderedDict()

    async def compile(self, field: str, parts: list[Part], salt: str = "") -> str:
        """Returns the grammar for `parts`, or raises a 400 that names `field`.

        The cache is per `salt`, or a quick answer would show which schemas other clients use.
        """
        line = msgspec.json.encode(parts)
        too_large = bad_field(field, f"its grammar may have {MAX_GRAMMAR_CHARACTERS} bytes at most")
        if len(line) > MAX_GRAMMAR_CHARACTERS:
            raise too_large
        future = self._future(salt, line)
        if not future.done():
            await asyncio.wait([asyncio.wrap_future(future)], timeout=WAIT_SECONDS)
        if not future.done():
            raise ApiError(429, "Too many new grammars are waiting to be compiled.")
        if future.exception() or not future.result().cacheable:
            self._cache.pop((salt, line), None)
        compiled = future.result()
        if not compiled.grammar:
            raise bad_field(field, compiled.error[:500])
        if len(compiled.grammar) > MAX_GRAMMAR_CHARACTERS:
            raise too_large
        return compiled.grammar

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for thread in list(self._children):
            self._end_child(thread)

    def _future(self, salt: str, line: bytes) -> Future[_Compiled]:
        cache, key = self._cache, (salt, line)
        if key not in cache:
            if len(cache) == CACHED_GRAMMARS:
                if not next(iter(cache.values())).done():
                    raise ApiError(429, "Too many new grammars are waiting to be compiled.")
                cache.popitem(last=False)
            cache[key] = self._threads.submit(self._ask_child, line)
        cache.move_to_end(key)
        return cache[key]

    def _ask_child(self, line: bytes) -> _Compiled:
        thread = threading.get_ident()
        if thread in self._children and self._children[thread].poll() is not None:
            self._end_child(thread)
        if thread not in self._children:
            self._children[thread] = subprocess.Popen(
                [sys.executable, "-P", child.__file__],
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
            return msgspec.json.decode(answer, type=_Compiled)
        if self._end_child(thread) == -signal.SIGALRM:
            return _Compiled(
                error=f"it took more than {child.SECONDS} s to compile", cacheable=False
            )
        return _Compiled(error="it is too deep or too large to compile", cacheable=False)

    def _end_child(self, thread: int) -> int:
        process = self._children.pop(thread)
        process.communicate()
        return process.returncode
