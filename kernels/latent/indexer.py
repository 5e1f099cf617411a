"""The indexer of DeepSeek's sparse attention, which selects the keys that a token attends to."""

import torch
from torch import Tensor

from baton.kernels.latent.attention import all_keys
from baton.kernels.latent.plan import LatentBatch
from baton.kernels.latent.store import rotate


def select_keys(
    queries: Tensor, head_weights: Tensor, rotations: Tensor, cache: Tensor, batch: LatentBatch
) -> Tensor:
    """`LatentBatch.selected`: the slots of each token's `top_k` best keys, in no certain order.

    A key's score is the sum over heads of `weight * relu(query · key)`. The earlier wins a tie.

    queries: `[tokens, heads, width]`, not yet rotated, with any row stride
    head_weights: `[tokens, heads]`, dense
    cache: the indexer's keys, as in `store_latents`
    """
    top_k, queries = batch.tiling.top_k, rotate(queries, rotations, batch.positions).float()
    selected = batch.positions.new_zeros(len(queries), top_k)
    for keys in all_keys(batch, cache.shape[1]):
        stored, scores = keys.read(cache).float().mT, queries.new_zeros(keys.seen.shape)
        for query, weight in zip(queries.unbind(1), head_weights.unbind(1), strict=True):
            scores.addcmul_((query[keys.tokens] @ stored).relu_(), weight[keys.tokens, None])
        order = scores.masked_fill_(~keys.seen, -torch.inf).argsort(descending=True, stable=True)
        best = keys.slots[:, None].expand_as(order).gather(2, order[..., :top_k])
        selected[keys.tokens, : best.shape[2]] = best.to(selected.dtype)
    return selected
