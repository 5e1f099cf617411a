"""Copies between paged caches and dense tensors.

cache: `[layers, planes, blocks, heads, block_size, head_dim]`, perhaps a view of some of the heads
dense: `[layers, planes, heads, tokens, head_dim]`, which does not depend on the block size
"""

import torch
from torch import Tensor


def _places(cache: Tensor, slots: Tensor) -> tuple[slice | Tensor, ...]:
    heads, block_size = cache.shape[3:5]
    head, slots = torch.arange(heads, device=cache.device)[:, None], slots.to(cache.device)
    return slice(None), slice(None), slots // block_size, head, slots % block_size


def gather(cache: Tensor, slots: Tensor) -> Tensor:
    return cache[_places(cache, slots)].contiguous()


def scatter(cache: Tensor, slots: Tensor, dense: Tensor) -> None:
    cache[_places(cache, slots)] = dense.to(cache.device)


def copy_slots(source: Tensor, source_slots: Tensor, target: Tensor, target_slots: Tensor) -> None:
    """Copies slots between caches of any block sizes. No slot may be both read and written.

    Beside a cache on a GPU, the other may be in pinned host memory. Slots are then on the GPU.
    """
    scatter(target, target_slots, gather(source, source_slots))
