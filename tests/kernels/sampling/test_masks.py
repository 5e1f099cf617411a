"""Grammar masks, against NumPy's unpacking of the bits."""

import numpy as np
import pytest
import torch

from tests.kernels.support import DEVICE, ints, randn


@pytest.mark.parametrize("vocab", [33, 9001, 16384])
@pytest.mark.parametrize("mask_rows", [[2, -1, 0, 2, 3, 1], [-1] * 6], ids=["some", "none"])
def test_mask_logits(kernels, dtype, vocab, mask_rows):
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (4, -(-vocab // 32)), np.int32)
    words[1], words[3] = 0, -1
    allowed = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")[:, :vocab]
    wide = randn(len(mask_rows), vocab + 16, dtype=dtype)
    expected = wide.clone()
    for row, mask in enumerate(mask_rows):
        if mask >= 0:
            expected[row, :vocab][torch.as_tensor(allowed[mask] == 0, device=DEVICE)] = -torch.inf
    kernels.mask_logits(wide[:, :vocab], ints(words), ints(mask_rows))
    assert torch.equal(wide, expected)
