"""How a batch's latent attention is cut into work, decided on the host from upper bounds.

A span takes one of two forms with the same result. *Absorbed*, its queries are projected into the
latents' space, and all heads read the cached latents as they are. *Expanded*, its context is first
projected to each head's keys and values. At DeepSeek's sizes that costs as much as 400 queries,
and then each query takes under a third of the arithmetic, so it suits a prompt's longer chunks.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.attention.plan import Ints, Spans, Tiling, expand, plan_short
from baton.kernels.state.rows import MAX_RUN

CHUNK_WIDTH = 3  # row, last token, where its keys start in the workspace
TILE_WIDTH = 4  # row, first token, tokens, where its keys start in the workspace
# The workspace holds the keys and values of this many pairs of a token and a head.
_CAPACITY = 2**20


class Pass(NamedTuple):
    """The expanded chunks and the heads that share the workspace at one time."""

    chunks: slice
    tiles: slice
    heads: range


@dataclass(frozen=True)
class LatentTiling:
    heads: int  # of this rank
    top_k: int  # the most keys that a token attends to; 0 is all
    absorbed: Tiling
    capacity: int

    @classmethod
    def fit(cls, heads: int, top_k: int, context: int, card: Tiling) -> "LatentTiling":
        """The tiling for a model. `card` is that of plain one-head attention on this device."""
        lines = min(card.short_height, card.tall_height // 2)  # fewer with little shared memory
        groups = -(-heads // lines)
        group = -(-heads // groups)
        absorbed = replace(
            card,
            group=group,
            split_items=max(card.split_items // groups, 2),
            short_height=group if top_k else lines,  # tokens select different keys
            max_splits=128,
        )
        return cls(heads, top_k, absorbed, max(_CAPACITY, context))

    @property
    def head_groups(self) -> int:
        """The programs that share an absorbed work item, each with its own heads."""
        return -(-self.heads // self.absorbed.group)

    @property
    def height(self) -> int:
        """The tokens in an expanded tile."""
        return self.absorbed.tall_height

    def is_expanded(self, spans: Spans) -> NDArray[np.bool_]:
        """True for each span that runs in the expanded form, and not the absorbed one.

        A chunk after a long prefix is absorbed if its tiles would leave most of a card idle.
        """
        is_small = spans.counts <= max(32 * self.height // self.heads, 64)
        is_absorbed = (spans.counts <= MAX_RUN) | is_small & (spans.contexts >= 8 * spans.counts)
        return ~is_absorbed & (self.top_k == 0)

    def fits_graph(self, spans: Spans) -> bool:
        """True if the expanded spans fit into one pass, which is all that a CUDA graph has.

        A step that needs more is too long to gain much from a graph.
        """
        return int(spans.contexts[self.is_expanded(spans)].sum()) * self.heads <= self.capacity

    def most_items(self, tokens: int, chunks: int) -> list[int]:
        """The length to which a CUDA graph pads each list of `LatentWork`."""
        chunks = 0 if self.top_k else chunks
        tiles = tokens // self.height + chunks if chunks else 0
        return [tokens, self.absorbed.most_short_items(tokens), tokens, chunks, tiles]


class LatentWork(NamedTuple):
    """Work lists, on the host or on the device. Entries that are all zero are padding."""

    tokens: Any  # the absorbed tokens, each plus one
    items: Any  # their tiles and merges, as in `Work`
    merges: Any
    chunks: Any  # [expanded spans, CHUNK_WIDTH]
    tiles: Any  # [their tiles, TILE_WIDTH], chunk by chunk


@dataclass
class LatentBatch:
    """The metadata that a step's latent attention layers share."""

    spans: Spans
    block_table: Tensor
    rows: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    tiling: LatentTiling
    work: LatentWork
    passes: list[Pass]
    # With `top_k`, [tokens, top_k]: the slots that each token attends to, as the last indexer chose
    # them. Only the first `position + 1` of them are set.
    selected: Tensor | None = None
    # What an implementation derives from the above, kept so that only the first layer pays.
    derived: dict[Any, Any] = field(default_factory=dict, repr=False)


def plan_latent(spans: Spans, tiling: LatentTiling) -> tuple[LatentWork, list[Pass]]:
    if tiling.top_k:
        spans = _by_token(spans, tiling.top_k)
    is_expanded = tiling.is_expanded(spans)
    tokens = np.flatnonzero(np.repeat(~is_expanded, spans.counts)).astype(np.int32)
    items, merges = plan_short(spans, ~is_expanded, tiling.absorbed)

    rows, starts, counts, contexts = (
        each[is_expanded] for each in (spans.rows, spans.starts, spans.counts, spans.contexts)
    )
    tile_counts = -(-counts // tiling.height)
    contexts = np.minimum(contexts, tiling.capacity)  # a bound may lie beyond the longest context
    bases, passes = _plan_passes(contexts.tolist(), tile_counts.tolist(), tiling)
    chunk, index = expand(tile_counts)
    skipped = (tile_counts[chunk] - 1 - index) * tiling.height  # the longest starts first
    sizes = np.minimum(counts[chunk] - skipped, tiling.height)
    chunks = np.stack((rows, starts + counts - 1, bases), axis=1)
    tiles = np.stack((rows[chunk], starts[chunk] + skipped, sizes, bases[chunk]), axis=1)
    return LatentWork(tokens + 1, items, merges, chunks, tiles), passes


def _by_token(spans: Spans, top_k: int) -> Spans:
    """A span for each token, whose context is the number of keys that it selects."""
    span, index = expand(spans.counts)
    contexts = np.clip((spans.contexts - spans.counts)[span] + index + 1, 1, top_k)
    return Spans(spans.rows[span], spans.offsets[span] + index, np.ones_like(span), contexts)


def _plan_passes(
    contexts: list[int], tile_counts: list[int], tiling: LatentTiling
) -> tuple[Ints, list[Pass]]:
    """Where each chunk's keys start, and the passes. A long context takes a few heads at a time."""
    heads, capacity = range(tiling.heads), tiling.capacity
    if sum(contexts) * len(heads) <= capacity:  # open slices, as a graph's batches differ in length
        whole = Pass(slice(None), slice(None), heads)
        return np.cumsum([0, *contexts], dtype=np.int32)[:-1], [whole]
    bases, passes, first = list[int](), list[Pass](), 0
    while first < len(contexts):
        end, keys = first, 0
        while end < len(contexts) and (
            end == first or (keys + contexts[end]) * len(heads) <= capacity
        ):
            bases.append(keys)
            end, keys = end + 1, keys + contexts[end]
        tiles = slice(sum(tile_counts[:first]), sum(tile_counts[:end]))
        size = -(-len(heads) // -(-len(heads) // (capacity // keys)))  # passes of even size
        passes += [Pass(slice(first, end), tiles, heads[at : at + size]) for at in heads[::size]]
        first = end
    return np.array(bases, np.int32), passes
