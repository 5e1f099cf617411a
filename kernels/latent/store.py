"""The write of a token's latent, or of its indexer's key, to the cache.

Every cached vector and every query ends with its rotary values, of which each in the first half
turns with its partner in the second. Keys are rotated as they are stored, queries as they are used.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.attention.rope import FP8_MAX


def rotate(x: Tensor, rotations: Tensor, positions: Tensor) -> Tensor:
    """`[tokens, heads, width]` with its rotary values turned."""
    cos, sin = rotations.index_select(0, positions)[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    fixed, low, high = x.split_with_sizes([x.shape[-1] - 2 * half, half, half], dim=-1)
    return torch.cat((fixed, low * cos - high * sin, high * cos + low * sin), dim=-1).to(x.dtype)


def store_latents(
    x: Tensor, eps: float | None, rotations: Tensor, positions: Tensor, slots: Tensor, cache: Tensor
) -> None:
    """Rotates vectors and stores them. With `eps`, their other values get an RMSNorm with no gain.

    x: `[tokens, width]`, with any row stride
    rotations: `[context, rotary values]` in float32, cosines then sines
    cache: `[blocks, block_size, width]`, perhaps part of wider vectors; in float8, values saturate
    """
    vectors = rotate(x[:, None].float(), rotations, positions)[:, 0]
    if eps is not None:
        rank = x.shape[1] - rotations.shape[1]
        vectors[:, :rank] = F.rms_norm(vectors[:, :rank], (rank,), eps=eps)
    if cache.dtype == torch.float8_e4m3fn:
        vectors.clamp_(-FP8_MAX, FP8_MAX)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = vectors.to(cache.dtype)
