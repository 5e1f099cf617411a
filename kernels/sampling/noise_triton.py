"""The Triton twin of `noise`."""

import triton
import triton.language as tl

from baton.kernels.sampling import noise

MIX_1, MIX_2 = tl.constexpr(noise.MIX_1), tl.constexpr(noise.MIX_2)
SERIES_BELOW, BELOW_ONE = tl.constexpr(noise.SERIES_BELOW), tl.constexpr(noise.BELOW_ONE)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_1
    x = (x ^ (x >> 15)) * MIX_2
    return x ^ (x >> 16)


@triton.jit
def gumbel(
    seed_low: tl.tensor,
    seed_high: tl.tensor,
    choice: tl.tensor,
    position: tl.tensor,
    ids: tl.tensor,
) -> tl.tensor:
    low, high = seed_low.to(tl.uint32), seed_high.to(tl.uint32)
    choice, position = choice.to(tl.uint32), position.to(tl.uint32)
    inner = _mix(_mix(_mix(_mix(low) + choice) + position) + high)
    outer = _mix(_mix(_mix(_mix(high ^ 0xFFFFFFFF) + position) + choice) + low)
    bits = _mix(_mix(ids.to(tl.uint32) ^ inner) + outer)
    u = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, BELOW_ONE)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
    return -tl.log(tl.where(u < SERIES_BELOW, series, -tl.log(1 - u)))
