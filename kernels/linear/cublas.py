"""Has cuBLAS load its kernels before any request comes.

It picks a kernel by the number of rows, and loads it on first use. Loading waits for the device to
finish all that is enqueued, so a step's tokens would be read only with those of the next.
"""

import torch.nn.functional as F
from torch import Tensor

# Below 512, as in a last layer's products for the sampled rows alone, even neighbours differ.
_TRIED_ROWS = (*range(1, 512), *range(512, 2560, 16), *range(2560, 2**15, 128))

_loaded: set[object] = set()


def load_kernels(x: Tensor, weight: Tensor, bias: Tensor | None, most: int) -> None:
    """Runs `weight` once with each size up to `most` rows. A worker's first step is its largest."""
    if not x.is_cuda or (form := (weight.shape, x.dtype, x.device, bias is None)) in _loaded:
        return
    _loaded.add(form)
    # The largest go first, so that the rest reuse their memory.
    for rows in (most, *(rows for rows in reversed(_TRIED_ROWS) if rows < most)):
        F.linear(x[:rows], weight, bias)
