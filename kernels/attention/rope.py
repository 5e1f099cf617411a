"""Rotary position embedding, with the write of keys and values to the cache."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


class HeadNorm(NamedTuple):
    """An RMSNorm of each query and key, before it is rotated."""

    gains: Tensor  # [2, head_dim] in float32: for queries, then for keys
    eps: float


def rope_and_store(
    qkv: Tensor,
    rotations: Tensor,
    positions: Tensor,
    slots: Tensor,
    cache: Tensor,
    norm: HeadNorm | None = None,
) -> Tensor:
    """Rotates queries and keys, stores keys and values at `slots`, and returns the queries.

    qkv: `[tokens, (heads + 2 * kv_heads) * head_dim]`, with any row stride; it may be overwritten
    rotations: `[context, head_dim]` in float32, cosines then sines
    cache: `[2, blocks, kv_heads, block_size, head_dim]`; in float8_e4m3fn, values saturate
    returns: `[tokens, heads, head_dim]`
    """
    _, _, kv_heads, block_size, head_dim = cache.shape
    heads = qkv.view(len(qkv), -1, head_dim)
    cos, sin = rotations.index_select(0, positions)[:, None].chunk(2, dim=-1)
    turning = heads[:, :-kv_heads]
    if norm is not None:
        turning = F.rms_norm(turning.float(), (head_dim,), eps=norm.eps)
        turning[:, :-kv_heads] *= norm.gains[0]
        turning[:, -kv_heads:] *= norm.gains[1]
    low, high = turning.chunk(2, dim=-1)
    heads[:, :-kv_heads] = torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)
    keys_values = torch.unflatten(heads[:, -2 * kv_heads :], 1, (2, kv_heads))
    if cache.dtype == torch.float8_e4m3fn:
        keys_values = keys_values.clamp(-FP8_MAX, FP8_MAX).to(cache.dtype)
    cache[:, slots // block_size, :, slots % block_size] = keys_values
    return heads[:, : -2 * kv_heads]
