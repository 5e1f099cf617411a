"""Gumbel noise as a pure function of (seed, choice, position, token id).

That is what lets any worker continue a sampled request from its tokens alone, and what lets a
draft be checked against the very token that the target would have drawn. The constants and the
arithmetic are part of the protocol: workers that differ in them give different text.
"""

import torch
from torch import Tensor

# The multipliers of Chris Wellons' public-domain `lowbias32` integer hash.
MIX_1, MIX_2 = 0x7FEB352D, 0x846CA68B
# Below this, a series gives -log(1 - u) with the precision that 1 - u would lose.
SERIES_BELOW = 2.0**-6
BELOW_ONE = 1 - 2.0**-24


def _mix(x: Tensor) -> Tensor:
    """A bijection on 32 bits. The masks make int32's shifts logical, and its products wrap."""
    x = (x ^ (x >> 16) & 0xFFFF) * MIX_1
    x = (x ^ (x >> 15) & 0x1FFFF) * (MIX_2 - 2**32)
    return x ^ (x >> 16) & 0xFFFF


def gumbel(
    seed_low: Tensor, seed_high: Tensor, choices: Tensor, positions: Tensor, vocab_size: int
) -> Tensor:
    """The noise of each sample and token id, `[samples, vocab_size]`, from four int32 vectors."""
    inner = _mix(_mix(_mix(_mix(seed_low) + choices) + positions) + seed_high)
    outer = _mix(_mix(_mix(_mix(~seed_high) + positions) + choices) + seed_low)
    ids = torch.arange(vocab_size, dtype=torch.int32, device=positions.device)
    bits = _mix(_mix(ids ^ inner[:, None]) + outer[:, None])
    # Small values of u make the large noise, because that is where a float is dense.
    u = (((bits & 0x7FFFFFFF).float() + 0.5) * 2.0**-31).clamp_(max=BELOW_ONE)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
    return -torch.where(u < SERIES_BELOW, series, -torch.log(1 - u)).log_()
