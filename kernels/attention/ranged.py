"""Attention over a paged cache, in which each token sees a range of keys of its own."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.attention.plan import AttentionBatch


class KeyRanges(NamedTuple):
    """For each token, the positions of the keys that it sees: dense int32 vectors."""

    firsts: Tensor
    ends: Tensor  # one past the last


def ranged_attention(
    queries: Tensor,
    cache: Tensor,
    batch: AttentionBatch,
    ranges: KeyRanges,
    scale: float,
    biases: Tensor | None,
) -> Tensor:
    """A token whose range is empty gets zeros. Slots between a span's ranges must be finite.

    queries: `[tokens, heads, head_dim]`
    cache: as for `paged_attention`
    biases: `[heads, distances]` in float32, dense. It is added to a score by the key's distance
        from the last in the range. Its last column serves all longer distances.
    returns: `[tokens, heads * head_dim]`
    """
    size, spans, out = cache.shape[3], batch.spans, torch.zeros_like(queries)
    for row, start, count in zip(spans.rows, spans.starts, spans.counts, strict=True):
        tokens = slice(start, start + count)
        firsts, ends = ranges.firsts[tokens, None], ranges.ends[tokens, None]
        if not (sees_any := firsts < ends).any():
            continue
        first, end = int(firsts[sees_any].min()), int(ends[sees_any].max())
        blocks = batch.block_table[row, first // size : -(-end // size)]
        paged = cache.transpose(1, 2).index_select(2, blocks).flatten(2, 3)
        keys, values = paged[:, :, first % size :][:, :, : end - first].to(queries.dtype)

        places = torch.arange(first, end, device=queries.device)
        bias = torch.zeros(1, count, end - first, device=queries.device)
        if biases is not None:
            bias = biases[:, (ends - 1 - places).clamp(0, biases.shape[1] - 1)]
        bias.masked_fill_(sees_any & ((places < firsts) | (places >= ends)), -torch.inf)
        inputs = queries[tokens].transpose(0, 1), keys, values, bias.to(queries.dtype)
        q, k, v, mask = (each[None] for each in inputs)
        result = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        out[tokens] = result[0].transpose(0, 1) * sees_any[:, None]
    return out.flatten(1)
