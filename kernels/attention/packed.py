"""Attention both ways within each of many sequences that lie end to end, with no cache."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Bounds(NamedTuple):
    """For each token, the range of tokens that is its sequence. Both are `[tokens]` in int32."""

    starts: Tensor
    ends: Tensor


def packed_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bounds: Bounds,
    scale: float,
    window: int = 0,
    bias: Tensor | None = None,
) -> Tensor:
    """Returns `[tokens, heads, head_dim]`. The inputs have that shape too, with any row stride.

    window: a token attends to this many others on each side; 0 is all of its sequence
    bias: `[heads, 2 * reach + 1]` in float32, added to the scaled scores. Its middle is for a
        token's own key, and its ends are for all keys that are `reach` or more before and after.
    """
    out, start = queries.new_empty(queries.shape), 0
    for end in dict.fromkeys(bounds.ends.tolist()):
        mask = None
        if window or bias is not None:
            places = torch.arange(end - start, device=out.device)
            mask = _mask(places - places[:, None], window, bias).to(out.dtype)[None]
        q, k, v = (each[None, start:end].transpose(1, 2) for each in (queries, keys, values))
        attended = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        out[start:end], start = attended[0].transpose(0, 1), end
    return out


def _mask(distances: Tensor, window: int, bias: Tensor | None) -> Tensor:
    """`[heads or 1, queries, keys]`, from each key's position minus each query's."""
    if bias is None:
        mask = torch.zeros(1, *distances.shape, device=distances.device)
    else:
        reach = bias.shape[1] // 2
        mask = bias[:, distances.clamp(-reach, reach) + reach]
    return mask.masked_fill_(distances.abs() > window, -torch.inf) if window else mask
