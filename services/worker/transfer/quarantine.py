"""Blocks that an abandoned transfer may still write to."""

from dataclasses import dataclass, field

from baton.engine.cache.block_pool import BlockPool
from baton.proto.ranks import Released


@dataclass
class Quarantine:
    """Holds blocks of one cache group until every rank reports that no sender can write them."""

    group: int
    pool: BlockPool
    blocks: set[int]
    num_ranks: int
    unsafe: dict[int, list[int]] = field(default_factory=dict)  # each rank's latest report

    def update(self, released: Released) -> None:
        self.unsafe[released.rank] = released.unsafe
        if len(self.unsafe) == self.num_ranks:
            safe = self.blocks.difference(*self.unsafe.values())
            self.pool.release(sorted(safe))
            self.blocks -= safe
