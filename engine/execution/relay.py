"""Passes a step's hidden states from each stage of a pipeline to the next, outside any graph."""

from collections import deque

import torch
import torch.distributed as dist
from torch import Tensor

from baton.engine.execution.batch import Batch
from baton.engine.execution.graphs import Bucket
from baton.engine.execution.rank import Rank


class Relay:
    """Passes hidden states from one pipeline stage to the next.

    All ranks of a stage have the same hidden states, so each sends to its own successor.
    """

    def __init__(self, rank: Rank, width: int) -> None:
        self._rank, self._width = rank, width
        self._buffers: dict[Bucket, Tensor] = {}  # a graph reads from a fixed address
        self._sending: deque[tuple[dist.Work, Tensor]] = deque()
        # Gloo sends only from host memory.
        self._by_host = rank.shard.stages > 1 and dist.get_backend() != "nccl"

    def receive(self, batch: Batch) -> Tensor | None:
        """The previous stage's hidden states, `[tokens, width]`. None in the first stage."""
        rank, shard = self._rank, self._rank.shard
        if shard.is_first_stage:
            return None
        states = torch.empty(len(batch.offsets), self._width, dtype=rank.dtype, device=rank.device)
        if batch.bucket is not None:
            states = self._buffers.setdefault(batch.bucket, states)
        landing = states
        if self._by_host and states.is_cuda:
            landing = torch.empty_like(states, device="cpu", pin_memory=True)
        dist.recv(landing, shard.process_at(shard.stage - 1))
        return states if landing is states else states.copy_(landing, non_blocking=True)

    def send(self, states: Tensor) -> None:
        """Sends hidden states without waiting for the next stage, which may be steps behind."""
        shard = self._rank.shard
        if len(self._sending) == shard.stages:  # no more are in flight, so that step has ended
            self._sending[0][0].wait()
            self._sending.popleft()
        # A copy, because a graph's next replay overwrites its result.
        kept = states.to("cpu" if self._by_host else states.device, copy=True)
        work = dist.isend(kept, shard.process_at(shard.stage + 1))
        assert work is not None
        self._sending.append((work, kept))
