"""The mixture of experts against every expert's output written out in float64."""

import pytest
import torch

from baton.kernels.experts.moe import Experts
from tests.kernels.support import DEVICE, assert_close, randn


def check(kernels, dtype, tokens, every, chosen, *, held=None, normalized=True, shape=(64, 40)):
    """Expert 0 is always chosen and the last one never, and the last two tokens are garbage."""
    (hidden, inner), held = shape, held or range(every)
    x = randn(tokens + 2, hidden, dtype=dtype)
    gate_up = randn(len(held), 2 * inner, hidden, dtype=dtype) / hidden**0.5
    down = randn(len(held), hidden, inner, dtype=dtype) / inner**0.5
    logits = (torch.rand(tokens + 2, every, device=DEVICE).argsort() / 32).to(dtype)  # no ties
    logits[:, 0], logits[:, -1] = every / 32, -1

    shares = logits[:tokens].double().softmax(-1)
    shares *= shares >= shares.topk(chosen).values[:, -1:]
    shares /= shares.sum(-1, keepdim=True) if normalized else 1
    gate, up = torch.einsum("th,eih->tei", x[:tokens].double(), gate_up.double()).chunk(2, -1)
    outputs = torch.einsum("tei,ehi->teh", gate * gate.sigmoid() * up, down.double())
    exact = (outputs * shares[:, list(held), None]).sum(1)

    x[-2], logits[-2], logits[-1] = torch.nan, torch.nan, torch.inf
    experts = Experts(gate_up, down, held.start, chosen, normalized)
    assert_close(kernels.mix_experts(x, logits, experts)[:tokens], exact)


pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of NaNs


@pytest.mark.parametrize("tokens", [1, 25, 70, 250])
def test_every_size_of_tile(kernels, dtype, tokens):
    check(kernels, dtype, tokens, 5, 2)


def test_shares_that_are_not_normalised_and_sizes_of_several_tiles(kernels, dtype):
    check(kernels, dtype, 3, 12, 4, normalized=False, shape=(200, 136))


@pytest.mark.parametrize("held", [range(3), range(3, 8)])
def test_a_rank_with_some_of_the_experts(kernels, dtype, held):
    check(kernels, dtype, 20, 8, 3, held=held)


@pytest.mark.skipif(DEVICE.type == "cpu", reason="too large for the interpreter")
@pytest.mark.parametrize("tokens", [2, 600, 2000])
def test_the_shape_of_qwen3_30b(triton_twins, dtype, tokens):
    check(triton_twins, dtype, tokens, 128, 8, held=range(32), shape=(2048, 768))


@pytest.mark.slow
def test_more_pairs_than_are_listed_at_once(kernels):
    check(kernels, torch.float32, 300, 9, 7)
