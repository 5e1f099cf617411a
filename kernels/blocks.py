"""Copies between a paged cache and a dense tensor.

cache: `[layers, planes, blocks, heads, block_size, head_dim]`
dense: `[layers, planes, heads, tokens, head_dim]`, which does not depend on the block size
"""

import torch
from torch import Tensor


def _vectors(cache: Tensor, slots: Tensor) -> Tensor:
    """Where each (head, token) lies in a plane flattened to `[vectors, head_dim]`."""
    heads, block_size = cache.shape[3:5]
    head = torch.arange(heads, device=cache.device)[:, None]
    return ((slots // block_size * heads + head) * block_size + slots % block_size).flatten()


def gather(cache: Tensor, slots: Tensor) -> Tensor:
    dense = cache.flatten(2, 4).index_select(2, _vectors(cache, slots))
    return torch.unflatten(dense, 2, (cache.shape[3], len(slots)))


def scatter(cache: Tensor, slots: Tensor, dense: Tensor) -> None:
    cache.flatten(2, 4).index_copy_(2, _vectors(cache, slots), dense.flatten(2, 3))
