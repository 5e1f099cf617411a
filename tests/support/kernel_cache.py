"""Lets the processes of one test run compile each CPU kernel once between them."""

import functools
import hashlib
import inspect
import os
import sys
import threading
from pathlib import Path

# The folder is the run's own, so no entry is older than the source. Unset, nothing is shared.
FOLDER_VARIABLE = "PYTEST_KERNEL_FOLDER"


def share_compiled_kernels():
    """Does nothing in a process that has not imported the CPU's kernels."""
    if not (threads := sys.modules.get("baton.kernels.cpu.threads")):
        return
    llvm = sys.modules["llvmlite.binding"]
    compile_function, create_engine = threads.compile_function, llvm.create_mcjit_compiler
    hooks = threading.local()

    def create_hooked_engine(*arguments):
        engine = create_engine(*arguments)
        engine.set_object_cache(**vars(hooks))
        return engine

    def compile_once(emit, arguments):
        folder = os.environ.get(FOLDER_VARIABLE)
        # The thread team's functions have an address of this process in them.
        if not folder or isinstance(emit, functools.partial):
            return compile_function(emit, arguments)
        path = Path(folder, _name_of(emit))
        try:
            if not path.exists():
                hooks.notify_func = lambda _, code: _save(path, code)
                return compile_function(emit, arguments)
            # LLVM takes the saved code in place of that of an empty function.
            code = path.read_bytes()
            hooks.getbuffer_func = lambda _: code
            return compile_function(lambda *_: None, arguments)
        finally:
            vars(hooks).clear()

    threads.compile_function, llvm.create_mcjit_compiler = compile_once, create_hooked_engine


def _name_of(emit):
    kernel = inspect.getclosurevars(emit).nonlocals
    identity = kernel["body"].__module__, kernel["body"].__qualname__, kernel["constants"]
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def _save(path, code):
    unfinished = path.with_suffix(f".{os.getpid()}")
    unfinished.write_bytes(code)
    unfinished.replace(path)
