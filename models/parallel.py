"""One rank's part of a model under tensor parallelism."""

from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from baton.proto.errors import SetupError


class Heads(NamedTuple):
    query: range
    kv: range


def deal(items: range, hands: int, hand: int) -> range:
    """Consecutive parts whose sizes differ by at most one."""
    return items[len(items) * hand // hands : len(items) * (hand + 1) // hands]


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def part(self, count: int) -> range:
        return deal(range(count), self.size, self.rank)

    def heads(self, heads: int, kv_heads: int) -> Heads:
        """Whole query groups while there are enough; beyond that, several ranks share a KV head."""
        if self.size > heads:
            raise SetupError(f"{self.size} ranks are too many for {heads} attention heads")
        group = heads // kv_heads
        if self.size <= kv_heads:
            kv = self.part(kv_heads)
            return Heads(range(kv.start * group, kv.stop * group), kv)
        teams = (deal(range(self.size), kv_heads, head) for head in range(kv_heads))
        head, team = next(each for each in enumerate(teams) if self.rank in each[1])
        query = deal(range(head * group, (head + 1) * group), len(team), team.index(self.rank))
        return Heads(query, range(head, head + 1))

    def sum(self, partial: Tensor) -> Tensor:
        """Adds up the ranks' tensors, in place. Every rank gets the very same bits."""
        if self.size > 1:
            dist.all_reduce(partial)
        return partial

    @property
    def can_be_recorded(self) -> bool:
        """Whether `sum` works inside a CUDA graph."""
        return self.size == 1 or dist.get_backend() == "nccl"
