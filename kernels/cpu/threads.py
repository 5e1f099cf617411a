"""Runs a kernel's items on as many threads as torch is set to use.

A decoding step has hundreds of kernels of some microseconds, and waking a sleeping thread takes
longer than one of them. But threads that spin at a barrier stall each other on a busy host. So the
caller posts its items on a board and starts on them at once, and helpers take what they can. It
never waits for a helper that has taken nothing. Between kernels, helpers offer their core to any
other thread that wants it, and after some milliseconds they sleep.
"""

import ctypes
import functools
import inspect
import os
import struct
import threading
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir

from baton.kernels.cpu.compiler import compile_function
from baton.kernels.cpu.language import (
    I32,
    I64,
    VOID,
    Pointer,
    Value,
    Variable,
    builder,
    call,
    integer,
    loop,
    maximum,
    scratch,
    when,
    where,
)

_MOST_THREADS = 256
# How often a thread looks in vain before it sleeps, or the caller yields. It outlasts the gap
# between two steps, since a helper that is woken may be put on its caller's core.
_PATIENCE = 50_000
# The board's fields, as indices of int64. Those with different writers are cache lines apart.
_IS_TAKEN, _LEFT, _JOB, _THREADS, _DONE = 0, 16, 17, 18, 32
_IS_ASLEEP, _PIPES = 48, 48 + _MOST_THREADS  # for each helper
# A job's fields. The kernel's own arguments follow.
_CODE, _ITEMS, _JOB_THREADS, _ARGUMENTS = range(4)
_FOREVER = 2**62


def kernel(body: Callable[..., None]) -> Callable[..., Callable[..., None]]:
    """Turns `body(item, *arguments, **constants)` into `body(**constants)(items, *arguments)`.

    Arguments are integers and addresses. Each set of constants is compiled on first use.
    """
    parameters = inspect.signature(body).parameters.values()
    count = sum(each.kind != each.KEYWORD_ONLY for each in parameters) - 1
    pack = struct.Struct(f"{_ARGUMENTS + count}q").pack

    @functools.cache
    def specialized(**constants: Any) -> Callable[..., None]:
        def emit(job: Value, first: Value, end: Value) -> None:
            fields = Pointer(job, torch.int64) + _ARGUMENTS
            arguments = [(fields + index).load() for index in range(count)]
            for item in loop(first, end):
                body(item, *arguments, **constants)

        code, team = compile_function(emit, 3), _team()

        def launch(items: int, *arguments: int) -> None:
            if (threads := torch.get_num_threads()) > team.size:
                threads = team.grow(threads)
            team.run(pack(code, items, threads, *arguments))

        return launch

    return specialized


# Bytes for a kernel to work in, which are quicker to get than a tensor.
workspace: Callable[[int], Any] = torch.UntypedStorage


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class _Team:
    """The board and the helpers of this process. Neither holds the GIL while it works."""

    def __init__(self) -> None:
        self.size, self._growing = 1, threading.Lock()
        # Never freed, since helpers may look at it while the interpreter exits.
        allocate = ctypes.CDLL(None).calloc
        allocate.restype = ctypes.c_void_p
        board = allocate(_PIPES + _MOST_THREADS, 8)
        self._board = (ctypes.c_int64 * (_PIPES + _MOST_THREADS)).from_address(board)
        run = compile_function(functools.partial(_run, board), 1)
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(run)
        assist = compile_function(functools.partial(_assist, board), 2)
        self._assist = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(assist)

    def grow(self, threads: int) -> int:
        with self._growing:
            while self.size < min(threads, _MOST_THREADS):
                waking, self._board[_PIPES + self.size] = os.pipe()
                helper = threading.Thread(
                    target=self._assist, args=(self.size, waking), daemon=True
                )
                helper.start()
                self.size += 1
            return min(threads, self.size)


_team = functools.cache(_Team)


def _run(place: int, job: Value) -> None:
    """The caller's part. If another caller has the board, it works alone."""
    board, fields = Pointer(integer(place), torch.int64), Pointer(job, torch.int64)
    items, threads = (fields + _ITEMS).load(), (fields + _JOB_THREADS).load()
    with when(where(items > 1, threads, 1) <= 1):
        _work(job, integer(0), items)
        builder.get().ret_void()
    with when(_atomic("xchg", board + _IS_TAKEN, 1) > 0):
        _work(job, integer(0), items)
        builder.get().ret_void()
    (board + _JOB).store(job)
    (board + _DONE).store(integer(0))
    _atomic("xchg", board + _THREADS, threads)
    _atomic("xchg", board + _LEFT, items)
    for helper in loop(1, threads):
        with when(_read(board + _IS_ASLEEP + helper) > 0):
            _atomic("xchg", board + _IS_ASLEEP + helper, 0)
            call("write", I64, (board + _PIPES + helper).load(), job, integer(1))
    for tries in loop(0, _FOREVER):
        _take_some(board)
        with when(_read(board + _DONE) >= items):
            _atomic("xchg", board + _IS_TAKEN, 0)
            builder.get().ret_void()
        with when(tries > _PATIENCE):  # a helper lost its core in the middle of an item
            call("sched_yield", I32)


def _assist(place: int, number: Value, pipe: Value) -> None:
    """A helper's life. If it misses a call to wake, that one kernel does without it."""
    board, idle = Pointer(integer(place), torch.int64), Variable(integer(0))
    for _ in loop(0, _FOREVER):
        idle.set(idle.get() + 1)
        with when(number < _read(board + _THREADS)), when(_take_some(board)):
            idle.set(integer(0))
        with when(idle.get() > 0):
            call("sched_yield", I32)
        with when(idle.get() > _PATIENCE):
            _atomic("xchg", board + _IS_ASLEEP + number, 1)
            call("read", I64, pipe, Value(scratch(1).ir), integer(1))
            idle.set(integer(0))


def _take_some(board: Pointer) -> Value:
    """Works on a share of the items that are left. False if there are none."""
    left = _read(board + _LEFT)
    with when(left > 0):
        count = maximum(left // (_read(board + _THREADS) * 2), 1)
        swap = builder.get().cmpxchg((board + _LEFT).ir, left.ir, (left - count).ir, "seq_cst")
        with when(Value(builder.get().extract_value(swap, 1))):
            # Only now is the job read: it cannot end, or be replaced, before these items are done.
            job = (board + _JOB).load()
            first = (Pointer(job, torch.int64) + _ITEMS).load() - left
            _work(job, first, first + count)
            _atomic("add", board + _DONE, count)
    return left > 0


def _work(job: Value, first: Value, end: Value) -> None:
    code = (Pointer(job, torch.int64) + _CODE).load()
    function = builder.get().inttoptr(code.ir, ir.FunctionType(VOID, [I64] * 3).as_pointer())
    builder.get().call(function, [job.ir, first.ir, end.ir])


def _read(field: Pointer) -> Value:
    return Value(builder.get().load_atomic(field.ir, "acquire", 8, typ=I64))


def _atomic(operation: str, field: Pointer, operand: Value | int) -> Value:
    """Returns what the field held before."""
    return Value(builder.get().atomic_rmw(operation, field.ir, integer(operand).ir, "seq_cst"))
