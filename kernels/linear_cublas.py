"""Has cuBLAS load its kernels before any request comes.

It picks a kernel by the number of rows, and loads it on first use. Loading waits for the device to
finish all that is enqueued, so a step's tokens would be read only with those of the next.
"""

import torch.nn.functional as F
from torch import Tensor

_FINE_ROWS, _FINE_STEP, _COARSE_STEP = 1024, 8, 64

_loaded: set[object] = set()


def load_kernels(x: Tensor, weight: Tensor, bias: Tensor | None, most: int) -> None:
    """For products of under `most` rows of `x`. A worker's first step, a trial, is its largest."""
    if not x.is_cuda or (form := (weight.shape, x.dtype, x.device, bias is None)) in _loaded:
        return
    _loaded.add(form)
    fine = range(_FINE_STEP, min(most, _FINE_ROWS), _FINE_STEP)
    # The largest go first, so that the rest reuse their memory.
    for rows in reversed([*fine, *range(_FINE_ROWS, most, _COARSE_STEP)]):
        F.linear(x[:rows], weight, bias)
