"""The mixture of experts against every expert's output written out in float64."""

import numpy as np
import pytest
import torch

from baton.kernels.elementwise.activation import FUNCTIONS
from baton.kernels.experts.moe import Experts
from baton.kernels.experts.routing import Router
from baton.kernels.linear.lora import Stack, plan_tiles
from tests.kernels.support import DEVICE, DTYPES, assert_close, ints, randn


def written_out(x, shares, experts):
    """`shares` is `[tokens, held]`, and 0 where an expert is not chosen."""
    before, after = (shares, shares > 0) if experts.scales_inputs else (shares > 0, shares)
    inner = torch.einsum("th,eih->tei", x.double(), experts.gate_up.double()) * before[..., None]
    inner += 0 if experts.gate_up_bias is None else experts.gate_up_bias
    gate, up = inner.chunk(2, -1) if experts.is_gated else (inner, 1)
    if limit := experts.swiglu_limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
        inner = gate / (1 + (-1.702 * gate).exp()) * up
    else:
        inner = FUNCTIONS[experts.activation](gate) * up
    outputs = torch.einsum("tei,ehi->teh", inner, experts.down.double())
    outputs += 0 if experts.down_bias is None else experts.down_bias
    return (outputs * after[..., None]).sum(1)


def check(kernels, dtype, tokens, every, chosen, *, held=None, shape=(64, 40), **form):
    """Expert 0 is always chosen and the last one never, and the last two tokens are garbage."""
    (hidden, inner), held = shape, held or range(every)
    x, height = randn(tokens + 2, hidden, dtype=dtype), inner * (1 + form.pop("gated", True))
    gate_up = randn(len(held), height, hidden, dtype=dtype) / hidden**0.5
    down = randn(len(held), hidden, inner, dtype=dtype) / inner**0.5
    if form.pop("bias", False):
        form["gate_up_bias"] = randn(len(held), height, dtype=dtype)
        form["down_bias"] = randn(len(held), hidden, dtype=dtype)
    router = Router(chosen, form.pop("normalized", True))
    experts = Experts(gate_up, down, held.start, router, **form)
    logits = (torch.rand(tokens + 2, every, device=DEVICE).argsort() / 32).to(dtype)  # no ties
    logits[:, 0], logits[:, -1] = every / 32, -1

    shares = logits[:tokens].double().softmax(-1)
    shares *= shares >= shares.topk(chosen).values[:, -1:]
    shares /= shares.sum(-1, keepdim=True) if router.renormalize else 1
    exact = written_out(x[:tokens], shares[:, list(held)], experts)

    x[-2], logits[-2], logits[-1] = torch.nan, torch.nan, torch.inf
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


def test_choices_stand_in_for_logits_and_may_name_no_expert(kernels, dtype):
    weights = [randn(3, *shape, dtype=dtype) / 8 for shape in ((48, 64), (64, 24))]
    experts = Experts(*weights, 2, Router(3, True))
    x, logits = randn(20, 64, dtype=dtype), randn(20, 8)
    choices = kernels.choose_experts(logits, experts.router)
    assert choices.experts.tolist() == logits.topk(3).indices.tolist()
    choices.experts[:5] = -1
    mixed = kernels.mix_experts(x, choices, experts)
    assert not mixed[:5].any()
    assert_close(mixed[5:], kernels.mix_experts(x, logits, experts)[5:].double())


@pytest.mark.parametrize(
    "form",
    [
        {"activation": "relu2", "gated": False},
        {"activation": "gelu_tanh", "scales_inputs": True},
        {"swiglu_limit": 1.5, "bias": True},
    ],
    ids=["no gate", "scaled inputs", "clamped"],
)
def test_other_kinds_of_expert(kernels, form):
    check(kernels, DTYPES[-1], 5, 4, 2, **form)


@pytest.mark.parametrize("tokens", [45, pytest.param(700, marks=pytest.mark.slow)])
def test_adapters_equal_experts_with_their_factors_merged(kernels, tokens):
    """A rank holds the last two of three experts. Most tokens have the second of two adapters."""
    dtype, shapes = DTYPES[-1], ((32, 48, 64), (16, 64, 24))
    weights = [randn(2, outputs, inputs, dtype=dtype) / 8 for _, outputs, inputs in shapes]
    lora = [
        Stack(*(randn(4, *s, dtype=dtype) / 8 for s in ((r, i), (o, r))), w.new_zeros(4, o), (o,))
        for (r, o, i), w in zip(shapes, weights, strict=True)
    ]
    experts = Experts(*weights, 1, Router(2, True), lora=lora)
    x, logits, slots = randn(tokens, 64, dtype=dtype), randn(tokens, 3), np.arange(tokens) % 5
    slots = slots.clip(max=2)
    shares = logits.double().softmax(-1)
    shares *= shares > shares.amin(-1, keepdim=True)
    shares /= shares.sum(-1, keepdim=True)

    mixed = kernels.mix_experts(x, logits, experts, ints(plan_tiles(slots, 2)))
    for slot in range(3):
        changes = [(each.b.double() @ each.a.double()).chunk(2)[slot - 1] for each in lora]
        merged = [w + change * (slot > 0) for w, change in zip(weights, changes, strict=True)]
        own = ints(slots) == slot
        assert_close(
            mixed[own], written_out(x, shares[:, 1:], Experts(*merged, *experts[2:4]))[own]
        )


@pytest.mark.skipif(DEVICE.type == "cpu", reason="too large for the interpreter")
@pytest.mark.parametrize("tokens", [2, 600, 2000])
def test_the_shape_of_qwen3_30b(triton_twins, dtype, tokens):
    check(triton_twins, dtype, tokens, 128, 8, held=range(32), shape=(2048, 768))


@pytest.mark.slow
def test_more_pairs_than_are_listed_at_once(kernels):
    check(kernels, torch.float32, 300, 9, 7)
