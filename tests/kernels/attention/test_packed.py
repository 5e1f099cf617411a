"""Attention both ways over packed sequences, against its definition."""

import numpy as np
import pytest
import torch

from baton.kernels.attention.packed import Bounds
from tests.kernels.support import DEVICE, assert_close, ints, randn


def by_definition(queries, keys, values, bounds, scale, window, bias):
    places = torch.arange(len(queries), device=DEVICE)
    distances = places - places[:, None]
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys.double()) * scale
    if bias is not None:
        reach = bias.shape[1] // 2
        scores += bias[:, distances.clamp(-reach, reach) + reach]
    is_seen = (bounds.starts == bounds.starts[:, None]) & (distances.abs() <= (window or 10**6))
    weights = scores.masked_fill(~is_seen, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, values.double())


@pytest.mark.parametrize(("dim", "window", "reach"), [(64, 0, 0), (24, 9, 0), (8, 0, 20)])
def test_each_token_sees_only_its_own_sequence(kernels, dtype, dim, window, reach):
    lengths = np.array([1, 70, 3, 1, 64, 12])
    ends = np.repeat(lengths.cumsum(), lengths)
    bounds = Bounds(ints(ends - np.repeat(lengths, lengths)), ints(ends))
    qkv = randn(len(ends), 3, 2, dim, dtype=dtype).unbind(1)
    bias = randn(2, 2 * reach + 1) if reach else None
    arguments = (*qkv, bounds, dim**-0.5, window, bias)
    assert_close(kernels.packed_attention(*arguments), by_definition(*arguments))
