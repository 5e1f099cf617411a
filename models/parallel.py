"""The mesh of ranks, and one rank's part of a model: its stage's layers, and its slice of each.

A worker's ranks are numbered by data-parallel replica, within that by pipeline stage from the last
to the first, and within that by tensor-parallel slice.
"""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from baton.models.small_all_reduce import SmallAllReduce
from baton.proto.errors import SetupError

_MOST_GATHERED = 2**16  # values; with more, each rank adds up only a slice of them


class Heads(NamedTuple):
    """The attention heads that one rank holds."""

    query: range
    kv: range


def split_evenly(items: range, parts: int, index: int) -> range:
    """Part `index` of `items`, cut into consecutive parts whose sizes differ by at most one."""
    return items[len(items) * index // parts : len(items) * (index + 1) // parts]


@dataclass(frozen=True)
class Shard:
    """A rank's place in tensor parallelism (`rank` of `size`), a pipeline, and the replicas."""

    rank: int = 0  # among the `size` ranks of its stage
    size: int = 1
    stage: int = 0
    stages: int = 1
    replica: int = 0
    replicas: int = 1
    # The ranks of its stage, and those of its replica. None stands for all of the worker's.
    group: dist.ProcessGroup | None = None
    replica_group: dist.ProcessGroup | None = None
    world: dist.ProcessGroup | None = None  # all ranks of all replicas, once they have joined
    small: SmallAllReduce | None = None  # for the tensors that it takes, in place of `group`'s
    sums_in_order: bool = False  # True if `all_reduce` must round alike for any size of tensor

    @classmethod
    def of_process(cls, process: int, size: int, stages: int, replicas: int = 1) -> "Shard":
        """A process's shard. A replica's first one schedules, so it gets the stage that samples."""
        replica, own = divmod(process, size * stages)
        return cls(own % size, size, stages - 1 - own // size, stages, replica, replicas)

    @classmethod
    def join(
        cls, process: int, size: int, stages: int, replicas: int, timeout: timedelta
    ) -> "Shard":
        """Like `of_process`, with its groups. Every process of the default group must call it."""

        def group_of(ranks: int) -> dist.ProcessGroup | None:
            if ranks in (1, size * stages * replicas):  # a lone rank makes no collective call
                return None
            group: dist.ProcessGroup = dist.new_subgroups(ranks, timeout=timeout)[0]  # type: ignore[no-untyped-call]
            return group

        stage = group_of(size)
        replica = stage if stages == 1 else group_of(size * stages)
        shard = cls.of_process(process, size, stages, replicas)
        return replace(shard, group=stage, replica_group=replica, world=dist.group.WORLD)

    @property
    def process(self) -> int:
        """This rank's number among all ranks of the worker, in all replicas."""
        return self.process_at(self.stage)

    def process_at(self, stage: int) -> int:
        """The process of this replica that holds this rank's slice of the layers of `stage`."""
        return ((self.replica + 1) * self.stages - 1 - stage) * self.size + self.rank

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, count: int) -> range:
        """This stage's layers. Earlier stages take the remainder, since the last also samples."""
        if self.stages > count:
            raise SetupError(f"--pipeline-parallel-size can be at most {count} for this model")
        theirs = split_evenly(range(count), self.stages, self.stages - 1 - self.stage)
        return range(count - theirs.stop, count - theirs.start)

    def part(self, count: int) -> range:
        """This rank's share of `count` rows, columns or experts."""
        return split_evenly(range(count), self.size, self.rank)

    def heads(self, heads: int, kv_heads: int) -> Heads:
        """This rank's heads. With more ranks than KV heads, several ranks hold the same one."""
        if self.size > heads:
            raise SetupError(f"{self.size} ranks are too many for {heads} attention heads")
        group = heads // kv_heads
        if self.size <= kv_heads:
            kv = self.part(kv_heads)
            return Heads(range(kv.start * group, kv.stop * group), kv)
        holders = (split_evenly(range(self.size), kv_heads, head) for head in range(kv_heads))
        head, ranks = next(each for each in enumerate(holders) if self.rank in each[1])
        query = split_evenly(
            range(head * group, (head + 1) * group), len(ranks), ranks.index(self.rank)
        )
        return Heads(query, range(head, head + 1))

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Adds up the tensors of a stage's ranks, in place. Each gets the very same bits."""
        if self.size > 2 and self.sums_in_order:  # two terms have only one sum
            partial.copy_(_ordered_sum(partial.flatten(), self).view_as(partial))
        elif self.small and self.small.takes(partial):
            self.small.reduce(partial)
        elif self.size > 1:
            dist.all_reduce(partial, group=self.group)
        return partial

    def all_gather(self, own: int, device: torch.device) -> list[int]:
        """The value of `own` in every process of this replica."""
        values = torch.zeros(self.size * self.stages, dtype=torch.int64, device=device)
        values[self.process % len(values)] = own
        if len(values) > 1:
            dist.all_reduce(values, group=self.replica_group)
        return values.tolist()

    @property
    def supports_graphs(self) -> bool:
        """True if `all_reduce` works inside a CUDA graph."""
        return self.size == 1 or dist.get_backend() == "nccl"


def _ordered_sum(own: Tensor, shard: Shard) -> Tensor:
    """The sum of the ranks' vectors, by a fixed tree. A ring orders it by each value's place."""
    count, is_sliced = shard.size, len(own) > _MOST_GATHERED
    if is_sliced:
        padded = F.pad(own, (0, -len(own) % count))
        dist.all_to_all_single(terms := torch.empty_like(padded), padded, group=shard.group)
    else:
        terms = _gathered(own, shard)
    terms = terms.view(count, -1)
    while half := count // 2:
        terms[:half] += terms[count - half : count]
        count -= half
    return _gathered(terms[0], shard)[: len(own)] if is_sliced else terms[0]


def _gathered(own: Tensor, shard: Shard) -> Tensor:
    dist.all_gather_into_tensor(every := own.new_empty(shard.size * len(own)), own, shard.group)
    return every
