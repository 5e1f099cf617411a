"""Elementwise functions that the kernels of recurrent layers share."""

import triton
import triton.language as tl


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    e = tl.exp(-tl.abs(x))  # the series keeps a small result's precision, which 1 + e would lose
    return tl.maximum(x, 0.0) + tl.where(e < 1e-3, e * (1 - e / 2), tl.log(1 + e))
