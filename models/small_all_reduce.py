"""A one-kernel all-reduce for small steps, used only where it proves right and faster than NCCL's.

Each rank copies its tensor into memory that all cards of the host have mapped, and then adds up
all copies in the order of the ranks, so that every rank gets the same bits.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

TRIAL_BYTES = (2**12, 2**14, 2**16, 2**18, 2**20)
_ALIGNMENT = 16  # bytes that the kernel loads at once
_CALLS, _ROUNDS = 20, 5  # calls that are timed together, and how often

_log = logging.getLogger(__name__)


class Reducer(Protocol):
    def connect(self) -> None:
        """Sets the reducer up. All ranks call this together, before any reduces."""

    def __call__(self, partial: Tensor) -> None:
        """Adds up the ranks' tensors, in place."""


class SymmetricReducer:
    """torch's one-shot all-reduce over its symmetric memory. It has no kernel for float16."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, dtype: torch.dtype) -> None:
        from torch.distributed import _symmetric_memory

        self._group = group
        size = TRIAL_BYTES[-1] // dtype.itemsize
        self._buffer = _symmetric_memory.empty(size, dtype=dtype, device=device)

    def connect(self) -> None:
        from torch.distributed import _symmetric_memory

        _symmetric_memory.rendezvous(self._buffer, self._group)

    def __call__(self, partial: Tensor) -> None:
        # The kernel needs aligned memory, and a view may be aligned on some ranks only.
        own = partial.clone() if partial.storage_offset() else partial
        shared = self._buffer[: own.numel()].view(own.shape)
        reduce = torch.ops.symm_mem.one_shot_all_reduce_copy_out
        reduce(shared, own, "sum", self._group.group_name, own)
        if own is not partial:
            partial.copy_(own)


@dataclass(frozen=True)
class SmallAllReduce:
    reduce: Reducer
    dtype: torch.dtype
    most_bytes: int

    def takes(self, partial: Tensor) -> bool:
        """True if the reducer can take `partial`. The answer is the same on every rank."""
        size = partial.nbytes
        return partial.dtype == self.dtype and 0 < size <= self.most_bytes and not size % _ALIGNMENT


class _RejectedError(Exception):
    pass


def choose_small_all_reduce(
    make: Callable[[dist.ProcessGroup, torch.device, torch.dtype], Reducer],
    group: dist.ProcessGroup,
    device: torch.device,
    dtype: torch.dtype,
) -> SmallAllReduce | None:
    """Tries a reducer beside the group's own. All ranks call this, and all get the same answer."""
    made: list[Reducer] = []
    most_bytes, timings = 0, []

    def most_of_any_rank(*values: float) -> list[float]:
        gathered = torch.tensor(values, dtype=torch.float64, device=device)
        dist.all_reduce(gathered, dist.ReduceOp.MAX, group)
        return gathered.tolist()

    def on_all_ranks(action: Callable[[], object]) -> None:
        """Runs `action`, and raises on every rank if it fails on any, so none goes on alone."""
        problem = None
        try:
            action()
        except Exception as error:  # torch's checks, the driver, or a torch without these names
            problem = str(error).strip().partition("\n")[0] or repr(error)
        if most_of_any_rank(problem is not None)[0]:
            raise _RejectedError(problem or "it failed on another rank")

    def try_size(size: int) -> list[float]:
        """The seconds of the reducer and of the group, on the slowest rank."""
        for turn in range(3):  # new values each time, so that a stale read shows
            seed = torch.Generator().manual_seed(3 * dist.get_rank() + turn)
            # Small integers, whose sums are exact in any type and order.
            ours = torch.randint(-4, 5, (size // dtype.itemsize,), generator=seed).to(device, dtype)
            dist.all_reduce(expected := ours.clone(), group=group)
            on_all_ranks(lambda: _check(made[0], ours, expected))  # noqa: B023 (called at once)
        zeros, seconds = torch.zeros_like(ours), list[float]()
        on_all_ranks(lambda: seconds.append(_seconds(lambda: made[0](zeros), device)))
        seconds.append(_seconds(lambda: dist.all_reduce(zeros, group=group), device))
        return most_of_any_rank(*seconds)

    try:
        on_all_ranks(lambda: made.append(make(group, device, dtype)))
        on_all_ranks(made[0].connect)
        for size in TRIAL_BYTES:
            own, usual = try_size(size)
            timings.append(f"{size // 1024} KiB in {own * 1e6:.0f} against {usual * 1e6:.0f} µs")
            if own >= usual:
                break
            most_bytes = size
    except _RejectedError as error:
        _log.warning("symmetric memory is not used: %s", error)
        return None
    _log.info("symmetric memory adds up to %d KiB: %s", most_bytes // 1024, ", ".join(timings))
    return SmallAllReduce(made[0], dtype, most_bytes) if most_bytes else None


def _check(reduce: Reducer, own: Tensor, expected: Tensor) -> None:
    reduce(own)
    if not torch.equal(own, expected):
        raise ValueError("its sums are wrong")


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """The time of one call. On a GPU it is replayed from a graph, as in a small step."""

    def run() -> None:
        for _ in range(_CALLS):
            call()

    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            run()
    times = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        if device.type == "cuda":
            graph.replay()
            torch.cuda.synchronize(device)
        else:
            run()
        times.append(time.perf_counter() - started)
    return min(times) / _CALLS
