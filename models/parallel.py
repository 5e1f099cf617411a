"""One rank's part of a model: the layers of its pipeline stage, and its slice of each."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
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
    rank: int = 0  # among the `size` ranks of its stage
    size: int = 1
    stage: int = 0
    stages: int = 1
    team: dist.ProcessGroup | None = None  # the ranks of its stage, if there are other stages

    @classmethod
    def of_process(cls, process: int, size: int, stages: int) -> "Shard":
        """The last stage comes first, so that the process that schedules sees what is sampled."""
        return cls(process % size, size, stages - 1 - process // size, stages)

    @property
    def process(self) -> int:
        """Its number among all ranks of the worker."""
        return self.process_at(self.stage)

    def process_at(self, stage: int) -> int:
        """The rank that has the same slice of another stage's layers."""
        return (self.stages - 1 - stage) * self.size + self.rank

    @property
    def embeds(self) -> bool:
        return self.stage == 0

    @property
    def samples(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, count: int) -> range:
        """Any odd ones go to earlier stages, because the last also projects and samples."""
        if self.stages > count:
            raise SetupError(f"--pipeline-parallel-size can be at most {count} for this model")
        theirs = deal(range(count), self.stages, self.stages - 1 - self.stage)
        return range(count - theirs.stop, count - theirs.start)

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
        """Adds up the tensors of a stage's ranks, in place. Each gets the very same bits."""
        if self.size > 1:
            dist.all_reduce(partial, group=self.team)
        return partial

    def gather(self, own: int, device: torch.device) -> list[int]:
        """The number that each rank of each stage gave."""
        values = torch.zeros(self.size * self.stages, dtype=torch.int64, device=device)
        values[self.process] = own
        if len(values) > 1:
            dist.all_reduce(values)
        return values.tolist()

    @property
    def can_be_recorded(self) -> bool:
        """Whether `sum` works inside a CUDA graph."""
        return self.size == 1 or dist.get_backend() == "nccl"
