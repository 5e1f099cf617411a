"""Causal attention over a paged cache, for any mix of query lengths."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.attention.plan import AttentionBatch, Ints, Scoring


class _Group(NamedTuple):
    """Spans that are padded to one shape and computed together."""

    tokens: Tensor  # [spans, queries]; a shorter span repeats its last token
    pages: Tensor  # [2 * spans * kv_heads * blocks], into `_pages`
    unwritten: Tensor  # which of the gathered vectors no token of their span sees
    bias: Tensor  # [spans, 1 or kv_heads, queries * heads a KV head, keys]


def paged_attention(
    queries: Tensor, cache: Tensor, batch: AttentionBatch, scoring: Scoring
) -> Tensor:
    """Attends from each token to its sequence's keys. Slots behind a window may hold anything.

    queries: `[tokens, heads, head_dim]`
    cache: `[2, blocks, kv_heads, block_size, head_dim]`, in the queries' type or float8_e4m3fn,
        with any strides between planes and between blocks
    returns: `[tokens, heads * head_dim]`
    """
    _, _, kv_heads, _, head_dim = cache.shape
    scale = scoring.scale or head_dim**-0.5
    reach = scoring.window, scoring.chunked, scoring.first_key, cache.stride()
    if reach not in batch.derived:
        batch.derived[reach] = [
            _group(spans, cache, batch, scoring, queries.dtype)
            for spans in batch.spans.by_context()
        ]
    out = queries.new_zeros(len(queries), kv_heads, batch.tiling.group, head_dim)
    for group in batch.derived[reach]:
        spans, count = group.tokens.shape
        paged = _pages(cache).index_select(0, group.pages).to(queries.dtype)
        # Another sequence may have left a NaN there, which a weight of zero would not cancel.
        paged.view(-1, head_dim).index_fill_(0, group.unwritten, 0)
        keys, values = paged.view(2, spans, kv_heads, -1, head_dim)
        asked = (
            queries[group.tokens].view(spans, count, *out.shape[1:]).transpose(1, 2).flatten(2, 3)
        )
        if scoring.cap or scoring.sinks is not None:
            weights = _weights(asked.float() @ keys.float().mT * scale, group, scoring)
            result = weights.to(values.dtype) @ values
        else:
            result = F.scaled_dot_product_attention(asked, keys, values, group.bias, scale=scale)
        out[group.tokens] = torch.unflatten(result, 2, (count, -1)).transpose(1, 2)
    return out.flatten(1)


def _weights(scores: Tensor, group: _Group, scoring: Scoring) -> Tensor:
    """The softmax of `scores`, which has the shape of `group.bias`, under a cap or beside sinks."""
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    scores = scores + group.bias
    if scoring.sinks is None:
        return scores.softmax(dim=-1)
    sinks = scoring.sinks.view(scores.shape[1], -1, 1).repeat(1, group.tokens.shape[1], 1)
    return (scores - scores.logsumexp(dim=-1, keepdim=True).logaddexp(sinks)).exp()


def _pages(cache: Tensor) -> Tensor:
    """A 2-D view of `cache` with a row for each head of each block, and unused rows between."""
    step = math.gcd(*cache.stride()[:3])
    last = sum((cache.shape[axis] - 1) * cache.stride(axis) for axis in range(3))
    return cache.as_strided((last // step + 1, cache.shape[3] * cache.shape[4]), (step, 1))


def _group(
    chosen: Ints, cache: Tensor, batch: AttentionBatch, scoring: Scoring, dtype: torch.dtype
) -> _Group:
    _, _, kv_heads, block_size, _ = cache.shape
    spans, device = batch.spans, cache.device
    counts = spans.counts[chosen, None]
    tokens = spans.starts[chosen, None] + np.minimum(np.arange(counts.max()), counts - 1)
    index = torch.as_tensor(tokens, device=device)
    positions = batch.positions[index][..., None]

    window = scoring.window or 2**30
    starts = positions - (positions % window if scoring.chunked else window - 1)
    first = starts[:, 0].clamp(min=0) // block_size
    last = positions[:, -1] // block_size
    entries = first + torch.arange(int((last - first).max()) + 1, device=device)
    rows = torch.as_tensor(spans.rows[chosen, None], device=device)
    table = batch.block_table[rows, entries.minimum(last)]
    plane, block, head = (stride // _pages(cache).stride(0) for stride in cache.stride()[:3])
    pages = table[:, None].long() * block + torch.arange(kv_heads, device=device)[:, None] * head
    pages = torch.stack((pages, pages + plane))

    keys = first[:, None] * block_size + torch.arange(table.shape[1] * block_size, device=device)
    unseen = (keys > positions[:, -1:]) | (keys < starts[:, :1])
    earliest = positions.clamp(max=scoring.first_key).maximum(starts)
    hidden = (keys > positions) | (keys < earliest)
    bias = cache.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
    bias = bias[:, None, :, None].expand(-1, -1, -1, batch.tiling.group, -1)
    if scoring.slopes is not None:
        distances = (positions - keys)[:, None, :, None]
        bias = (bias - scoring.slopes.view(kv_heads, 1, -1, 1) * distances).to(dtype)
    unwritten = unseen.expand(2, -1, kv_heads, -1).flatten().nonzero().flatten()
    return _Group(index, pages.flatten(), unwritten, bias.flatten(2, 3))
