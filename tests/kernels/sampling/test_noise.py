"""The noise is the same everywhere, has Gumbel's distribution, and hides its key's structure."""

import math

import pytest
import torch

from baton.kernels.sampling.noise import gumbel
from tests.kernels.support import DEVICE, ints

KEYS = [(0, 0, 0, 0), (1, 0, 0, 5), (-1, -1, 127, 131071), (-(2**31), 2**31 - 1, 3, 77)]


def plain_gumbel(low, high, choice, position, token):
    def mix(x):
        x %= 2**32
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    inner = mix(mix(mix(mix(low) + choice) + position) + high)
    outer = mix(mix(mix(mix(~high) + position) + choice) + low)
    u = (mix(mix(token ^ inner) + outer) % 2**31 + 0.5) / 2**31
    return -math.log(-math.log1p(-u))


def test_torch_equals_exact_arithmetic():
    exact = [[plain_gumbel(*key, token) for token in range(500)] for key in KEYS]
    noise = gumbel(*ints(KEYS).T, 500)
    torch.testing.assert_close(noise.cpu(), torch.tensor(exact), atol=5e-5, rtol=0)


@pytest.mark.usefixtures("triton_twins")
def test_triton_equals_torch():
    from tests.kernels.sampling.noise_probe import write_noise

    noise = torch.empty(len(KEYS), 4096, device=DEVICE)
    write_noise[(len(KEYS),)](ints(KEYS), noise, 4096)
    torch.testing.assert_close(noise, gumbel(*ints(KEYS).T, 4096), atol=1e-5, rtol=0)


@pytest.mark.parametrize("counted", range(4), ids=["seed_low", "seed_high", "choice", "position"])
def test_consecutive_keys_give_independent_noise(counted):
    key = ints([[0] * 256] * 4)
    key[counted] = ints(range(256))
    noise = gumbel(*key, 4096)
    assert noise.isfinite().all()
    bins = (torch.exp(-torch.exp(-noise.double())) * 32).long()
    for first, second in [(bins[:-1:2], bins[1::2]), (bins[:, :-1:2], bins[:, 1::2])]:
        counts = (first * 32 + second).flatten().bincount(minlength=1024).double()
        chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
        assert abs(chi_square - 1023) < 4.5 * math.sqrt(2 * 1023)
    correlations = torch.corrcoef(bins.double()).fill_diagonal_(0)
    assert correlations.abs().max() < 5.5 / math.sqrt(4096)
