"""A mixture of experts: a token goes through the few MLPs that the router ranks first."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels.elementwise.activation import activate
from baton.kernels.experts.routing import Choices, Router, route
from baton.kernels.linear.lora import Stack, token_slots
from baton.kernels.linear.matmul import linear
from baton.kernels.linear.packed import ExpertsWeight, Weight
from baton.kernels.linear.panels import ExpertPanels
from baton.kernels.linear.quantized import Matrix, dense
from baton.kernels.linear.w8a8 import W8A8, experts_as_w8a8

SWIGLU_ALPHA = 1.702

Product = Callable[[Tensor, Weight, Tensor | None], Tensor]


class Experts(NamedTuple):
    """The experts that one rank holds, whole or in part."""

    gate_up: ExpertsWeight  # [held, 2 * inner, hidden], gates first; with no gate, half of that
    down: ExpertsWeight  # [held, hidden, inner]
    first: int  # the number of the first one held
    router: Router
    activation: str = "silu"  # a key of `activation.FUNCTIONS`
    swiglu_limit: float = 0  # if set, `clamped_swiglu` replaces the activation
    gate_up_bias: Tensor | None = None  # [held, outputs]
    down_bias: Tensor | None = None
    scales_inputs: bool = False  # True if a share multiplies the expert's input, not its output
    # For `gate_up` and `down`. A stack's slots are each adapter's held experts in turn.
    lora: tuple[Stack, Stack] | None = None

    @property
    def is_gated(self) -> bool:
        return self.gate_up.shape[1] != self.down.shape[2]


def pack_experts(matrices: Sequence[Matrix]) -> ExpertsWeight:
    """Stacks one matrix of each expert, in the form that `mix_experts` reads."""
    return experts_as_w8a8(matrices) or torch.stack([dense(matrix) for matrix in matrices])


def clamped_swiglu(x: Tensor, limit: float) -> Tensor:
    """The activation of gpt-oss. `x` holds the gate, then up."""
    gate, up = x.chunk(2, dim=-1)
    gate = gate.clamp(max=limit)
    return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


def mix_experts(
    x: Tensor,
    logits: Tensor | Choices,
    experts: Experts,
    adapters: Tensor | None = None,
    product: Product = linear,
) -> Tensor:
    """The outputs of the chosen experts that are held, each times its share, added up.

    x: `[tokens, hidden]`; a row of padding may hold anything, and affects no other
    logits: `[tokens, all experts]`, or what `choose_experts` made of them
    adapters: the step's tiles, or None if no token has an adapter
    """
    chosen, shares = route(logits, experts.router)
    chosen -= experts.first
    held, lora = experts.down.shape[0], None if adapters is None else experts.lora
    slots = chosen[:, 0] * 0 if adapters is None else token_slots(adapters, len(x))
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in set(chosen.flatten().tolist()) & set(range(held)):
        tokens, places = torch.where(chosen == expert)
        share = shares[tokens, places, None]
        inner = _project(product, x[tokens], experts.gate_up, experts.gate_up_bias, expert)
        if lora:
            inner += _adapted(x[tokens], lora[0], slots[tokens], expert, held)
        if experts.scales_inputs:
            inner *= share
        if experts.swiglu_limit:
            inner = clamped_swiglu(inner, experts.swiglu_limit)
        else:
            inner = activate(inner, experts.activation, experts.is_gated)
        outputs = _project(product, inner, experts.down, experts.down_bias, expert)
        if lora:
            outputs += _adapted(inner, lora[1], slots[tokens], expert, held)
        out[tokens] += outputs if experts.scales_inputs else outputs * share
    return out.to(x.dtype)


def _project(
    product: Product, x: Tensor, weight: ExpertsWeight, bias: Tensor | None, expert: int
) -> Tensor:
    assert isinstance(weight, Tensor | W8A8 | ExpertPanels)
    return product(x, weight[expert], None if bias is None else bias[expert])


def _adapted(x: Tensor, stack: Stack, slots: Tensor, expert: int, held: int) -> Tensor:
    """What each row's adapter adds to an expert's projection."""
    terms = x.new_zeros(len(x), stack.b.shape[1])
    for slot in set(slots.tolist()) - {0}:
        own, index = slots == slot, (slot - 1) * held + expert
        terms[own] = x[own] @ stack.a[index].T @ stack.b[index].T
    return terms
