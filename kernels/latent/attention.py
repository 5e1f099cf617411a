"""Causal attention over a paged cache of latents, from which each head's keys and values follow."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.latent.plan import LatentBatch
from baton.kernels.latent.store import rotate

_SELECTED_AT_ONCE = 32  # tokens, each of which gets a copy of its keys


class LatentWeights(NamedTuple):
    up: Tensor  # [heads, key_dim + value_dim, rank], dense: a latent's key, then its value
    key_dim: int  # without the rotary values, which all heads share
    rotations: Tensor  # as in `store_latents`
    scale: float  # of the scores
    # Only its own query sees the key at position 0. This holds in short spans, which is where a
    # draft head attends.
    hides_first: bool = False


class Keys(NamedTuple):
    """The keys of some spans, padded to one shape. Padding repeats a span's last token or key."""

    tokens: Tensor  # [spans, queries]
    slots: Tensor  # [spans, keys]
    seen: Tensor  # [spans, queries, keys]

    def read(self, cache: Tensor) -> Tensor:
        return cache[self.slots // cache.shape[1], self.slots % cache.shape[1]]


def latent_attention(
    queries: Tensor, cache: Tensor, weights: LatentWeights, batch: LatentBatch
) -> Tensor:
    """Attends from each token to its sequence's keys, or to those in `batch.selected`.

    queries: `[tokens, heads, key_dim + rotary values]`, not yet rotated, with any row stride
    cache: as in `store_latents`
    returns: `[tokens, heads * value_dim]`
    """
    up, key_dim, rotations, scale, hides_first = weights
    queries = rotate(queries, rotations, batch.positions)
    absorbed = torch.einsum("thk,hkr->thr", queries[..., :key_dim], up[:, :key_dim])
    asked = torch.cat((absorbed, queries[..., key_dim:]), dim=-1)
    mixed = torch.zeros_like(asked)
    for keys in _selected_keys(batch) if batch.tiling.top_k else all_keys(batch, cache.shape[1]):
        # Heads share their keys, so they take the place of a sequence's queries.
        latents = keys.read(cache).to(asked.dtype)[:, None].expand(-1, keys.tokens.shape[1], -1, -1)
        seen = keys.seen
        if hides_first:
            first = batch.block_table[batch.rows[keys.tokens[:, :1]], :1] * cache.shape[1]
            seen = seen & (
                (keys.slots[:, None] != first) | (batch.positions[keys.tokens, None] == 0)
            )
        mixed[keys.tokens] = F.scaled_dot_product_attention(
            asked[keys.tokens], latents, latents, seen[:, :, None], scale=scale
        )
    return torch.einsum("thr,hvr->thv", mixed[..., : up.shape[2]], up[:, key_dim:]).flatten(1)


def all_keys(batch: LatentBatch, block_size: int) -> list[Keys]:
    """The whole context of each of the batch's spans."""
    spans, device = batch.spans, batch.positions.device
    if (groups := batch.derived.get("keys")) is None:
        groups = batch.derived["keys"] = []
        for chosen in spans.by_context():
            counts = spans.counts[chosen, None]
            indices = spans.starts[chosen, None] + np.minimum(np.arange(counts.max()), counts - 1)
            tokens = torch.as_tensor(indices, device=device)
            positions = batch.positions[tokens]
            keys = torch.arange(int(positions.max()) + 1, device=device)
            written = keys.minimum(positions[:, -1:])  # a later slot may hold a NaN
            blocks = batch.block_table[batch.rows[tokens[:, :1]], written // block_size]
            slots = blocks * block_size + written % block_size
            groups.append(Keys(tokens, slots, keys <= positions[..., None]))
    return groups


def _selected_keys(batch: LatentBatch) -> Iterator[Keys]:
    assert batch.selected is not None
    every = torch.arange(int(batch.spans.counts.sum()), device=batch.positions.device)
    for tokens in every[:, None].tensor_split(-(-len(every) // _SELECTED_AT_ONCE)):
        last = batch.positions[tokens].clamp(max=batch.tiling.top_k - 1)
        keys = torch.arange(int(last.max()) + 1, device=tokens.device)
        yield Keys(tokens, batch.selected[tokens, keys.minimum(last)], (keys <= last)[:, None])
