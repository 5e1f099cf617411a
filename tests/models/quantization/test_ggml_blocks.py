"""Baton's reading of each of ggml's types, against the `gguf` package's."""

import gguf
import pytest
import torch

from baton.kernels.linear.panels import to_panels
from baton.kernels.linear.quantized import dense
from baton.models.loading.sources import NamedTensors
from baton.models.quantization import ggml_blocks
from baton.models.quantization.ggml_types import FLOATS, TYPES
from baton.models.quantization.stored import StoredLinear
from tests.support.ggml import random_blocks


@pytest.mark.parametrize("name", sorted(TYPES.keys() - FLOATS.keys()))
def test_every_weight_is_exact(name, monkeypatch):
    monkeypatch.setattr(ggml_blocks, "_AT_ONCE", 1024)  # so that it takes several turns
    kind, blocks = gguf.GGMLQuantizationType[name], random_blocks(name, 5, 512)
    matrix = ggml_blocks.unpack_blocks(torch.from_numpy(blocks), kind, torch.float32)
    expected = torch.from_numpy(gguf.dequantize(blocks, kind))
    assert isinstance(matrix, torch.Tensor) == (TYPES[name] == 16)
    torch.testing.assert_close(dense(matrix), expected, atol=0, rtol=0, equal_nan=True)
    order = torch.arange(512).view(-1, 16).flip(0).flatten()
    moved = dense(ggml_blocks.reordered(matrix, order))
    torch.testing.assert_close(moved, expected[:, order], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["IQ2_XS", "IQ3_XXS", "IQ3_S"])
def test_a_cpu_holds_an_expanded_type_in_the_bits_that_are_announced(name):
    kind, blocks = gguf.GGMLQuantizationType[name], random_blocks(name, 64, 256, 0.02)
    stored = {"ggml_blocks": torch.from_numpy(blocks), "ggml_type": torch.tensor([kind.value])}
    tensors = {key: (tuple(each.shape), each) for key, each in stored.items()}
    weights = NamedTensors(tensors, "a test", torch.device("cpu"), torch.float32)
    panels = to_panels(StoredLinear(weights, "", 64, 256).ggml_matrix())
    assert panels.codes.itemsize * 8 == TYPES[name]
    expected = torch.from_numpy(gguf.dequantize(blocks, kind))
    torch.testing.assert_close(panels.rows(torch.arange(64)), expected, atol=2**-25, rtol=2**-11)
