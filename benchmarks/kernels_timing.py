"""What the kernel benchmarks share: Llama-3-8B's shape, the clock, and this card's limits."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.backend import triton_kernels

LAYERS, HIDDEN, INNER, VOCAB = 32, 4096, 14336, 128256
HEADS, KV_HEADS, DIM, BLOCK_SIZE = 32, 8, 128, 16
POOL_BLOCKS = 2**17


class Result(NamedTuple):
    name: str
    micros: float
    limit: float
    library: float | None = None  # cuBLAS, cuDNN or a plain copy


def randn(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=std)


def time_calls(calls: Sequence[Callable[[], object]], replays: int = 9) -> float:
    """The median microseconds of one call, when all are replayed as a graph."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return (
        statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3 / len(calls)
    )


class Card:
    """This GPU's kernels, and the measured rates from which limits are computed."""

    def __init__(self) -> None:
        self.kernels = triton_kernels()
        self.properties = torch.cuda.get_device_properties("cuda")
        self.pool = randn(2, POOL_BLOCKS, KV_HEADS, BLOCK_SIZE, DIM)
        self.gain, self.rotations = randn(HIDDEN), randn(2**15, DIM, std=0.7).float()
        square, plane = randn(8192, 8192), self.pool[0].view(torch.float32)
        self.bytes_a_micro = plane.nbytes / time_calls([plane.sum])
        self.flops_a_micro = 2 * 8192**3 / time_calls([partial(F.linear, square, square)] * 20)

    def limit(self, read: float, flops: float = 0) -> float:
        return max(read / self.bytes_a_micro, flops / self.flops_a_micro)
