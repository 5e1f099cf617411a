"""The cache groups of a model, and how their blocks fit into the slabs of the pool."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

_MOST_LARGEST_BLOCKS = 16  # in a slab; larger slabs waste less, but fewer of them fall idle
_TOLERATED_WASTE = 0.02


class Policy(NamedTuple):
    """How long a layer needs its state. Layers with equal policies form a cache group.

    The order is that of the groups: full attention, then windows, then recurrent state.
    """

    is_recurrent: bool = False
    window: int = 0
    chunked: bool = False


@dataclass(frozen=True)
class CacheLayout:
    """A model's cache groups, and how many blocks of each fit into a slab.

    Users count in whole blocks: `block_size` tokens in every layer that keeps tokens. If no layer
    does, a whole block is one recurrent state.
    """

    block_size: int
    policies: tuple[Policy, ...] = (Policy(),)
    blocks_per_slab: tuple[int, ...] = (1,)

    @property
    def has_recurrent_state(self) -> bool:
        return self.policies[-1].is_recurrent

    def keeps_every_token(self, context: int) -> bool:
        """True if a worker that has a sequence's state can go on from any prefix of it."""
        return not any(p.is_recurrent or 0 < p.window < context for p in self.policies)

    def slabs_for(self, num_blocks: int, num_states: int = 0) -> int:
        """The slabs that hold that many whole blocks and recurrent states."""
        counts = (num_states if each.is_recurrent else num_blocks for each in self.policies)
        pairs = zip(counts, self.blocks_per_slab, strict=True)
        return sum(-(-count // per_slab) for count, per_slab in pairs)

    def slabs_for_flag(self, num_blocks: int) -> int:
        """The size of the pool under `--num-blocks`. One sequence of that many blocks must fit."""
        return self.slabs_for(num_blocks, 1 if self.slabs_for(1) else num_blocks)

    def slabs_filled(self, counts: Sequence[int]) -> Fraction:
        """The memory that blocks take, by group, with no rounding to whole slabs."""
        return sum(map(Fraction, counts, self.blocks_per_slab), Fraction())

    def whole_blocks(self, slabs: Fraction | int) -> Fraction:
        return slabs / self._whole_block

    def longest_sequence(self, num_slabs: int, context: int) -> int:
        """The most tokens, up to `context`, that a sequence can have in a pool of its own."""
        counts = range(1, -(-context // self.block_size) + 1)
        fitting = bisect_right(counts, num_slabs, key=lambda count: self.slabs_for(count, 1))
        return min(fitting * self.block_size, context)

    @cached_property
    def _whole_block(self) -> Fraction:
        paged = [int(not policy.is_recurrent) for policy in self.policies]
        return self.slabs_filled(paged if any(paged) else [1])


def fit_slab(block_bytes: Sequence[int], alignment: int) -> tuple[int, ...]:
    """How many blocks of each group go into a slab: the smallest slab that wastes little."""
    choices = []
    for count in range(1, _MOST_LARGEST_BLOCKS + 1):
        size = count * max(block_bytes)
        counts = _counts_in(size, block_bytes, alignment)
        size += -size % (math.lcm(*counts) * alignment)
        waste = max(1 - n * each / size for n, each in zip(counts, block_bytes, strict=True))
        choices.append((max(waste, _TOLERATED_WASTE), count, counts))
    return min(choices)[2]


def _counts_in(size: int, block_bytes: Sequence[int], alignment: int) -> tuple[int, ...]:
    """A slab is rounded up to a multiple of every count, so awkward counts are lowered."""
    counts = [1] * len(block_bytes)
    for index in sorted(range(len(counts)), key=block_bytes.__getitem__, reverse=True):
        unit = math.lcm(*counts)
        for count in range(size // block_bytes[index], 1, -1):
            if -size % (math.lcm(unit, count) * alignment) <= size * _TOLERATED_WASTE:
                counts[index] = count
                break
    return tuple(counts)
