"""What `test_paged.py` cannot show on one processor."""

import pytest
import torch

from baton.kernels.backend import cpu_kernels
from baton.kernels.cpu import attention, compiler
from tests.kernels.attention.test_paged import check
from tests.kernels.support import DEVICE

pytestmark = pytest.mark.skipif(
    DEVICE.type != "cpu" or not compiler.is_supported(), reason="other kernels run here"
)


@pytest.mark.parametrize("chunk", [32, 64])
@pytest.mark.parametrize("heads", [(8, 2, 128), (2, 2, 80), (7, 1, 12)])
def test_the_chunks_of_every_processor(monkeypatch, chunk, heads):
    monkeypatch.setattr(attention, "_chunk", lambda: chunk)
    check(cpu_kernels(), torch.float32, [(1, 1), (1, 64), (3, 129), (45, 180)], heads)
