"""Causal attention over a paged cache, for any mix of query lengths."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.attention_plan import AttentionBatch, Ints
from baton.kernels.rows import MAX_RUN


class _Group(NamedTuple):
    """Spans that are padded to one shape and computed together."""

    tokens: Tensor  # [spans, queries]; a shorter span repeats its last token
    pages: Tensor  # [2 * spans * kv_heads * blocks], into the cache's (plane, block, head)
    unwritten: Tensor  # which of the gathered vectors lie past their span's end
    bias: Tensor  # [spans, 1, queries * heads a KV head, keys]


def paged_attention(
    queries: Tensor, cache: Tensor, batch: AttentionBatch, first_key: int = 0
) -> Tensor:
    """Each token attends to its row's positions from `first_key` (or its own, if less) to its own.

    queries: `[tokens, heads, head_dim]`
    cache: `[2, blocks, kv_heads, block_size, head_dim]`, in the queries' type or float8_e4m3fn
    returns: `[tokens, heads * head_dim]`
    """
    _, _, kv_heads, _, head_dim = cache.shape
    if batch.derived is None:
        batch.derived = [
            _group(spans, cache, batch, first_key, queries.dtype) for spans in _alike(batch)
        ]
    out = queries.new_zeros(len(queries), kv_heads, batch.tiling.group, head_dim)
    for group in batch.derived:
        spans, count = group.tokens.shape
        paged = cache.flatten(0, 2).index_select(0, group.pages).to(queries.dtype)
        # Another sequence may have left a NaN there, which a weight of zero would not cancel.
        paged.view(-1, head_dim).index_fill_(0, group.unwritten, 0)
        keys, values = paged.view(2, spans, kv_heads, -1, head_dim)
        asked = (
            queries[group.tokens].view(spans, count, *out.shape[1:]).transpose(1, 2).flatten(2, 3)
        )
        result = F.scaled_dot_product_attention(asked, keys, values, group.bias)
        out[group.tokens] = torch.unflatten(result, 2, (count, -1)).transpose(1, 2)
    return out.flatten(1)


def _alike(batch: AttentionBatch) -> list[Ints]:
    """Prompt chunks go alone, and the rest by context, so that padding at most doubles one."""
    spans = batch.spans
    sizes = np.ceil(np.log2(np.maximum(spans.contexts, 64)))
    keys = np.where(spans.counts > MAX_RUN, -1 - np.arange(len(sizes)), sizes)
    return [np.flatnonzero(keys == key).astype(np.int32) for key in np.unique(keys)]


def _group(
    chosen: Ints, cache: Tensor, batch: AttentionBatch, first_key: int, dtype: torch.dtype
) -> _Group:
    _, blocks, kv_heads, block_size, _ = cache.shape
    spans, device = batch.spans, cache.device
    counts = spans.counts[chosen, None]
    tokens = spans.starts[chosen, None] + np.minimum(np.arange(counts.max()), counts - 1)
    index = torch.as_tensor(tokens, device=device)
    positions = batch.positions[index][..., None]

    width = int(positions.max()) // block_size + 1
    table = batch.block_table[torch.as_tensor(spans.rows[chosen], device=device), :width]
    pages = table[:, None] * kv_heads + torch.arange(kv_heads, device=device)[:, None]
    pages = torch.stack((pages, pages + blocks * kv_heads))

    keys = torch.arange(width * block_size, device=device)
    past_end = (keys > positions.amax(dim=1, keepdim=True)).expand(2, -1, kv_heads, -1)
    hidden = (keys > positions) | (keys < positions.clamp(max=first_key))
    bias = cache.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
    bias = bias.repeat_interleave(batch.tiling.group, dim=1)[:, None]
    return _Group(index, pages.flatten(), past_end.flatten().nonzero().flatten(), bias)
