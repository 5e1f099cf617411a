"""CUDA graphs: a function of a batch is recorded once for each bucket, and then replayed."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

# A longer step takes an 8B model in FP8 on an H100 more time than an eager launch takes the host.
_MOST_PROMPT_TOKENS = 2048

_Result = TypeVar("_Result")


class Bucket(NamedTuple):
    """The size to which a batch is padded for a CUDA graph."""

    tokens: int
    samples: int  # and as many tokens in spans that are short enough to verify drafts
    chunks: int = 0  # the longer spans; with none, every token has one sample

    @classmethod
    def with_prompts(cls, tokens: int) -> "Bucket":
        return cls(tokens, samples=128, chunks=16)


class _Batch(Protocol):
    """The fields of a batch that select its graph."""

    @property
    def bucket(self) -> Bucket | None: ...

    @property
    def adapters(self) -> Tensor | None: ...

    @property
    def has_mrope(self) -> bool: ...


def bucket_sizes(most: int) -> list[int]:
    """The sizes of decode graphs. Padding wastes at most a quarter, except in tiny steps."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 40, 48, 64, 80, 96, 112, 128]
    while sizes[-1] < most:
        sizes.append(sizes[-1] + (32 if sizes[-1] < 256 else 64))
    return [*(size for size in sizes if size < most), most]


def prompt_bucket_sizes(most: int) -> list[int]:
    most = min(most, _MOST_PROMPT_TOKENS)
    sizes = (32, *range(64, 1024, 64), *range(1024, most, 128))
    return [*(size for size in sizes if size < most), most]


class Graphs:
    """One rank's graphs. They share their scratch memory, because one runs at a time."""

    def __init__(self) -> None:
        # In tokens, for steps without and with prompts. A step that fits none runs eagerly.
        self.buckets: list[int] = []
        self.prompt_buckets: list[int] = []
        self._pool: tuple[int, int] | None = None

    def stage(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Wraps `function(batch, *tensors)` so that it replays a graph if the batch has a bucket.

        The tensors must be the results of an earlier stage for the same bucket. Recording runs
        the function twice, so a bucket's first batch must be all padding. A result lasts until a
        stage that was recorded earlier runs.
        """
        recorded: dict[tuple[Bucket, bool, bool], tuple[torch.cuda.CUDAGraph, Tensor]] = {}

        def run(batch: _Batch, *tensors: Tensor) -> Tensor:
            if batch.bucket is None:
                return function(batch, *tensors)
            # A batch without adapters or M-RoPE has graphs of its own, and so pays for neither.
            if (kind := (batch.bucket, batch.adapters is None, batch.has_mrope)) not in recorded:
                recorded[kind] = self.record(lambda: function(batch, *tensors))
            graph, result = recorded[kind]
            graph.replay()
            return result

        return run

    def record(self, call: Callable[[], _Result]) -> tuple[torch.cuda.CUDAGraph, _Result]:
        call()  # compiling and allocating workspaces cannot be recorded
        torch.cuda.current_stream().synchronize()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with _without_collections():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            result = call()
            graph.capture_end()
        return graph, result


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Suspends garbage collection: freeing an earlier engine's graphs would spoil a recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
