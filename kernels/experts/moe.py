"""A mixture of experts: a token goes through the few gated MLPs that the router ranks first."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels.linear.matmul import gated_linear, linear
from baton.kernels.linear.packed import Packed, Weight
from baton.kernels.linear.quantized import Matrix, dense
from baton.kernels.linear.w8a8 import experts_as_w8a8


class Experts(NamedTuple):
    """The experts that one rank holds, whole or in part."""

    gate_up: Weight  # [held, 2 * inner, hidden], each one's gate first
    down: Weight  # [held, hidden, inner]
    first: int  # the number of the first one held
    chosen: int  # for each token, among all experts
    normalized: bool  # whether the shares of the chosen add up to one, or those of all


def pack_experts(matrices: Sequence[Matrix]) -> Weight:
    """Stacks one matrix of each expert, in the form that `mix_experts` reads."""
    return experts_as_w8a8(matrices) or torch.stack([dense(matrix) for matrix in matrices])


def mix_experts(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    """The outputs of the chosen experts that are held, each times its share, added up.

    x: `[tokens, hidden]`; a row of padding may hold anything, and affects no other
    logits: `[tokens, all experts]`
    """
    assert not isinstance(experts.gate_up, Packed)
    assert not isinstance(experts.down, Packed)
    shares, chosen = logits.float().softmax(dim=-1).topk(experts.chosen)
    if experts.normalized:
        shares /= shares.sum(dim=-1, keepdim=True)
    chosen -= experts.first
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in set(chosen.flatten().tolist()) & set(range(experts.down.shape[0])):
        tokens, places = torch.where(chosen == expert)
        inner = gated_linear(x[tokens], experts.gate_up[expert])
        out[tokens] += linear(inner, experts.down[expert], None) * shares[tokens, places, None]
    return out.to(x.dtype)
