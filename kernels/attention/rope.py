"""Rotary position embedding, with the write of keys and values to the cache."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max

# (strength, period, offset): a query grows by strength * ln(1 + (position + offset) // period).
Temperature = tuple[float, int, int]


class HeadNorm(NamedTuple):
    """An RMSNorm of each query and key, before it is rotated, and perhaps of each value."""

    gains: Tensor  # [2 or 3, head_dim] in float32: for queries, for keys, and for values
    eps: float
    # For a norm over all heads together, [tokens, 2] in float32: of the queries, and of the keys.
    # `gains` then has a row for each query head and each key head.
    mean_squares: Tensor | None = None


def rope_and_store(
    qkv: Tensor,
    rotations: Tensor | None,
    positions: Tensor,
    slots: Tensor,
    cache: Tensor,
    norm: HeadNorm | None = None,
    temperature: Temperature | None = None,
) -> Tensor:
    """Rotates queries and keys, stores keys and values at `slots`, and returns the queries.

    qkv: `[tokens, (heads + 2 * kv_heads) * head_dim]`, with any row stride; it may be overwritten
    rotations: `[context, head_dim]` in float32, cosines then sines; None rotates nothing
    cache: `[2, blocks, kv_heads, block_size, head_dim]`; in float8_e4m3fn, values saturate. With
        no KV heads, `qkv` holds only queries.
    returns: `[tokens, heads, head_dim]`
    """
    _, _, kv_heads, block_size, head_dim = cache.shape
    heads = qkv.view(len(qkv), -1, head_dim)
    queries, turning = heads.shape[1] - 2 * kv_heads, heads.shape[1] - kv_heads
    exact = heads if norm is None else _normed(heads, norm, [queries, kv_heads, kv_heads])
    if rotations is not None:
        cos, sin = rotations.index_select(0, positions)[:, None].chunk(2, dim=-1)
        low, high = exact[:, :turning].chunk(2, dim=-1)
        exact[:, :turning] = torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)
    if temperature is not None:
        strength, period, offset = temperature
        exact[:, :queries] *= 1 + strength * ((positions + offset) // period).log1p()[:, None, None]
    heads = exact.to(qkv.dtype)
    keys_values = torch.unflatten(heads[:, queries:], 1, (2, kv_heads))
    if cache.dtype == torch.float8_e4m3fn:
        keys_values = keys_values.clamp(-FP8_MAX, FP8_MAX).to(cache.dtype)
    cache[:, slots // block_size, :, slots % block_size] = keys_values
    return heads[:, :queries]


def _normed(heads: Tensor, norm: HeadNorm, counts: list[int]) -> Tensor:
    """`heads` after the norm, in float32. `counts` are those of queries, keys and values."""
    planes = list(heads.float().split_with_sizes(counts, dim=1))
    if norm.mean_squares is None:
        for at, gain in enumerate(norm.gains):
            planes[at] = F.rms_norm(planes[at], gain.shape, gain, norm.eps)
    else:
        shrinks = (norm.mean_squares + norm.eps).rsqrt()
        for at, gains in enumerate(norm.gains.split_with_sizes(counts[:2])):
            planes[at] = planes[at] * shrinks[:, at, None, None] * gains
    return torch.cat(planes, dim=1)
