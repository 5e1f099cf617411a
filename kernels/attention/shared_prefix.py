"""Cascade attention: rows that decode after one prefix share the tiles that read it.

The tokens of such rows lie next to each other. Each is in two tiles: one over the prefix, with
other rows' tokens, and its own over the rest. A merge joins the splits of both.
"""

import numpy as np

from baton.kernels.attention.plan import (
    MERGE_WIDTH,
    WORK_WIDTH,
    Ints,
    Spans,
    Tiling,
    Work,
    expand,
    plan_tall,
    plan_work,
    split_tiles,
    tiles_of,
)
from baton.kernels.state.rows import MAX_RUN

_UNIT = 128  # a prefix ends at a multiple of the keys that a kernel takes in one turn


def most_tiles(tokens: int) -> int:
    """The most short tiles that so many tokens can have, the shared ones included."""
    return tokens + tokens // 2


def partials_bytes(tokens: int, tiling: Tiling, kv_heads: int, dim: int) -> int:
    """The memory for the results of a layer's splits, in a CUDA graph of so many decodes."""
    return tiling.most_short_items(most_tiles(tokens)) * kv_heads * tiling.short_height * dim * 4


def plan_shared_work(spans: Spans, tiling: Tiling) -> Work:
    """Like `plan_work`, but a prefix that neighbouring spans share is read once for each tile."""
    if spans.shared is None or not spans.shared.any():
        return plan_work(spans, tiling)
    is_short, width = spans.counts <= MAX_RUN, tiling.short_height // tiling.group
    shared, prefixes = _prefix_tiles(spans, spans.shared, width)
    own, contexts = tiles_of(spans, is_short, width)
    own[:, 5] = prefixes[own[:, 1]]
    lengths = np.concatenate((contexts - own[:, 5], shared[:, 6]))
    items, firsts, splits = split_tiles(tiles := np.concatenate((own, shared)), lengths, tiling)

    tile, index = expand(tiles[:, 2])
    token, is_own = tiles[tile, 1] + index, tile < len(own)
    parts = np.stack((firsts[tile], splits[tile], index), axis=1)
    merges = np.zeros((len(prefixes), MERGE_WIDTH), np.int32)
    merges[:, 0] = np.arange(len(merges))
    merges[token[is_own], 1:4], merges[token[~is_own], 4:] = parts[is_own], parts[~is_own]
    tall = plan_tall(spans, ~is_short, tiling)
    return Work(items, tall, merges[merges[:, 2] + merges[:, 5] > 1])


def _prefix_tiles(spans: Spans, shared: Ints, width: int) -> tuple[Ints, Ints]:
    """The unsplit tiles over shared prefixes, and for each token the keys that those cover."""
    heads = np.flatnonzero(shared == 0)  # each begins a run of spans that share a prefix
    lengths = np.minimum.reduceat(np.where(shared, shared, 2**30), heads) // _UNIT * _UNIT
    tokens = np.add.reduceat(spans.counts, heads, dtype=np.int32)
    counts = -(-tokens // width)
    # Sharing costs a merge, so it must at least halve the reads. `most_tiles` relies on that.
    pays = (2 * counts <= np.add.reduceat(-(-spans.counts // width), heads)) & (lengths > 0)
    run, index = expand(counts * pays)
    tiles = np.zeros((len(run), WORK_WIDTH), np.int32)
    tiles[:, 0], tiles[:, 1] = spans.rows[heads[run]], spans.starts[heads[run]] + index * width
    tiles[:, 2], tiles[:, 6] = np.minimum(tokens[run] - index * width, width), lengths[run]
    return tiles, np.repeat(lengths * pays, tokens)
