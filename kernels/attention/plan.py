"""How a batch's attention is cut into work, decided on the host from upper bounds.

A tile is some consecutive tokens of one row, times the query heads that share a KV head. Decoding
and verification make short tiles, which are split along the context when there are too few to fill
the card. Prompt chunks make tall tiles.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.state.rows import MAX_RUN

Ints = NDArray[np.int32]

# Row, first token, tokens, split, splits. Then the length of a shared prefix, or 0: first for a
# tile that reads the keys after it, and then for one that reads the prefix.
WORK_WIDTH = 7
# Token. Then its tile's first work item, splits, and its index in the tile. Then the same three for
# its tile of a shared prefix.
MERGE_WIDTH = 7


class Spans(NamedTuple):
    """A batch's tokens, as consecutive runs that each belong to one row."""

    rows: Ints
    offsets: Ints  # of the first token, from the row's length
    counts: Ints
    contexts: Ints  # the last token's position + 1: exactly outside graphs, else at least
    shared: Ints | None = None  # the first keys that a short span has in common with the one before

    @property
    def starts(self) -> Ints:
        return np.cumsum(self.counts, dtype=np.int32) - self.counts

    @property
    def chunks(self) -> int:
        """The number of spans that are long enough for tall tiles."""
        return int((self.counts > MAX_RUN).sum())

    def by_context(self) -> list[Ints]:
        """Groups of spans in which padding at most doubles a context. A prompt chunk goes alone."""
        sizes = np.ceil(np.log2(np.maximum(self.contexts, 64)))
        keys = np.where(self.counts > MAX_RUN, -1 - np.arange(len(sizes)), sizes)
        return [np.flatnonzero(keys == key).astype(np.int32) for key in np.unique(keys)]


@dataclass(frozen=True)
class Tiling:
    group: int  # query heads for each KV head
    split_items: int  # the work items that fill the card
    short_height: int = 32
    tall_height: int = 128
    min_split_tokens: int = 64
    max_splits: int = 32

    @classmethod
    def fit(cls, heads: int, kv_heads: int, processors: int, small: bool = False) -> "Tiling":
        """The tiling for these heads. `small` is for a card with only 64 KB of shared memory."""
        group = heads // kv_heads
        height = 1 << (group - 1).bit_length()
        items = max(2 * processors // kv_heads, 2)
        tall = cls.short_height if small else cls.tall_height
        return cls(group, items, max(cls.short_height, height), max(tall, height))

    def most_short_items(self, tiles: int) -> int:
        return min(tiles + self.split_items, tiles * self.max_splits)

    def most_tall_items(self, tokens: int, chunks: int) -> int:
        return tokens // (self.tall_height // self.group) + chunks if chunks else 0


class Work(NamedTuple):
    short: Ints  # [items, WORK_WIDTH], those of split tiles first
    tall: Ints  # [items, WORK_WIDTH], each span's last tile, then the longest first
    merges: Ints  # [tokens of split tiles, MERGE_WIDTH]


@dataclass
class AttentionBatch:
    """The attention metadata that a group's layers share. All-zero items and merges are padding."""

    spans: Spans
    tiling: Tiling
    block_table: Tensor
    positions: Tensor
    short: Tensor
    tall: Tensor
    merges: Tensor
    chunks: int  # no fewer than `spans.chunks`; a graph holds this number for all its batches
    # What an implementation derives from the above, kept so that only the first layer pays.
    derived: dict[Any, Any] = field(default_factory=dict, repr=False)

    def ends_only(self) -> "AttentionBatch":
        """A copy of the batch that computes only the last token of each prompt chunk."""
        return replace(self, tall=self.tall[: self.chunks])


class Scoring(NamedTuple):
    """Which keys a query sees, up to its own, and how they are scored. The default is Llama's."""

    scale: float | None = None  # of the product; None is 1 / sqrt(head_dim)
    cap: float = 0  # a score becomes cap * tanh(score / cap)
    slopes: Tensor | None = None  # [heads] in float32, alike in every layer: the loss a position
    window: int = 0  # only this many keys are seen, the query's own among them
    first_key: int = 0  # earlier keys are seen only by their own query
    chunked: bool = False  # the window does not slide: it starts at a multiple of its size
    sinks: Tensor | None = None  # [heads] in float32: the score of one more key, with value zero


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """For `[2, 3]`: the owners `[0, 0, 1, 1, 1]` and the indices `[0, 1, 0, 1, 2]`."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    starts = np.cumsum(counts, dtype=np.int32) - counts
    return owners, np.arange(len(owners), dtype=np.int32) - starts[owners]


def plan_work(spans: Spans, tiling: Tiling) -> Work:
    """Cuts a batch's spans into work items. A kind of tile that the batch lacks is skipped."""
    is_tall = spans.counts > MAX_RUN
    count, no_items = np.count_nonzero(is_tall), np.empty((0, WORK_WIDTH), np.int32)
    tall = plan_tall(spans, is_tall, tiling) if count else no_items
    if count == len(is_tall):
        return Work(no_items, tall, np.empty((0, MERGE_WIDTH), np.int32))
    short, merges = plan_short(spans, ~is_tall, tiling)
    return Work(short, tall, merges)


def plan_tall(spans: Spans, chosen: NDArray[np.bool_], tiling: Tiling) -> Ints:
    tokens = tiling.tall_height // tiling.group
    tall, contexts = tiles_of(spans, chosen, tokens)
    is_end = np.zeros(len(tall), np.bool_)
    is_end[np.cumsum(-(-spans.counts[chosen] // tokens)) - 1] = True
    return tall[np.lexsort((-contexts, ~is_end))]


def plan_short(spans: Spans, chosen: NDArray[np.bool_], tiling: Tiling) -> tuple[Ints, Ints]:
    """The short tiles of the chosen spans: `Work.short` and `Work.merges`."""
    tiles, contexts = tiles_of(spans, chosen, tiling.short_height // tiling.group)
    items, firsts, splits = split_tiles(tiles, contexts, tiling)
    tile, index = expand(tiles[:, 2] * (splits > 1))
    merges = np.zeros((len(tile), MERGE_WIDTH), np.int32)
    merges.T[:4] = tiles[tile, 1] + index, firsts[tile], splits[tile], index
    return items, merges


def split_tiles(tiles: Ints, keys: Ints, tiling: Tiling) -> tuple[Ints, Ints, Ints]:
    """The items of tiles that read so many keys, and each tile's first item and number of them."""
    # Rounding down keeps the items of split tiles within `split_items`, which sizes buffers.
    share = max(-(-int(keys.sum()) // tiling.split_items), tiling.min_split_tokens)
    splits = np.clip(keys // share, 1, tiling.max_splits).astype(np.int32)
    order = np.argsort(-keys)
    place, split = expand(splits[order])
    items, firsts = tiles[tile := order[place]], np.empty_like(splits)
    items[:, 3], items[:, 4] = split, splits[tile]
    firsts[order] = np.flatnonzero(split == 0)
    return items, firsts, splits


def tiles_of(spans: Spans, chosen: NDArray[np.bool_], tokens: int) -> tuple[Ints, Ints]:
    """Unsplit work items for the chosen spans, and the context of each."""
    span, index = expand(np.where(chosen, -(-spans.counts // tokens), 0).astype(np.int32))
    skipped = index * tokens
    left = spans.counts[span] - skipped
    items = np.zeros((len(span), WORK_WIDTH), np.int32)
    items[:, 0], items[:, 1] = spans.rows[span], spans.starts[span] + skipped
    items[:, 2], items[:, 4] = np.minimum(left, tokens), 1
    return items, spans.contexts[span] - left + items[:, 2]
