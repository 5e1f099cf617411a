"""The recurrent part of a Gated DeltaNet layer: convolution, gated delta rule and gated norm."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.recurrent.conv import convolve
from baton.kernels.recurrent.plan import CHUNK, RecurrentBatch
from baton.kernels.recurrent.spans import advance_spans

L2_EPS = 1e-6


class DeltaWeights(NamedTuple):
    """One rank's parameters. A key head serves `group` consecutive value heads."""

    conv: Tensor  # [channels, kernel]; each key head has its query, its key, then its values
    decay: Tensor  # [value heads] in float32, negative
    dt_bias: Tensor  # [value heads] in float32
    gain: Tensor  # [value_dim]
    eps: float
    key_dim: int
    group: int


class DeltaMemory(NamedTuple):
    """What one layer keeps between steps."""

    conv: Tensor  # [blocks, key heads, channels / key heads * (kernel - 1)] in float32
    state: Tensor  # [blocks, value heads, key_dim * value_dim] in float32
    records: Tensor  # [slots, channels + 2 * value heads]: the convolution's inputs, then the rates


def gated_delta(
    x: Tensor, rates: Tensor, weights: DeltaWeights, memory: DeltaMemory, batch: RecurrentBatch
) -> Tensor:
    """Advances both states in place, and returns `rms_norm(q @ S) * silu(gate)` of each head.

    For each token, `S *= exp(g)` and then `S += beta * outer(k, v - k @ S)`, where q and k have
    length 1 but q is scaled as in attention, `beta = sigmoid(b)` and
    `g = decay * softplus(a + dt_bias)`.

    x: `[tokens, channels + value heads * value_dim]`: the convolution's inputs, then the gates
    rates: `[tokens, 2 * value heads]`: b, then a. Rows of this and of `x` may have any stride.
    returns: `[tokens, value heads * value_dim]`
    """
    value_dim, heads, channels = len(weights.gain), len(weights.decay), len(weights.conv)

    def advance(states: Sequence[Tensor], x: Tensor, rates: Tensor) -> tuple[Tensor, list[Tensor]]:
        convolved, history = convolve(states[0], x, weights.conv, None)
        s, outputs = states[1].view(len(x), heads, weights.key_dim, value_dim), []
        inputs = _by_head(convolved.to(x.dtype).float(), rates.float(), weights)
        for chunk in zip(*(torch.split(each, CHUNK, dim=2) for each in inputs), strict=True):
            y, s = _advance(s, *chunk)
            outputs.append(y)
        return torch.cat(outputs, dim=2).transpose(1, 2), [history, s]

    out = x.new_zeros(len(x), heads, value_dim, dtype=torch.float32)
    records = memory.records.tensor_split([channels], dim=1)
    advance_spans(advance, (x[:, :channels], rates), memory[:2], records, batch, out)
    normed = F.rms_norm(out, (value_dim,), weights.gain.float(), weights.eps)
    return (normed.flatten(1) * F.silu(x[:, channels:].float())).to(x.dtype)


def _by_head(convolved: Tensor, rates: Tensor, weights: DeltaWeights) -> list[Tensor]:
    """q, k, v, beta and g, each `[spans, value heads, tokens, width]`."""
    key_dim, heads, group = weights.key_dim, len(weights.decay), weights.group
    by_key_head = torch.unflatten(convolved, 2, (heads // group, -1))
    q, k, v = by_key_head.tensor_split([key_dim, 2 * key_dim], dim=3)
    q, k = (
        (each * torch.rsqrt(each.square().sum(3, True) + L2_EPS)).repeat_interleave(group, 2)
        for each in (q, k)
    )
    q, v = q * key_dim**-0.5, v.reshape(*q.shape[:3], -1)
    b, a = rates[..., None].chunk(2, dim=2)
    g = weights.decay[:, None] * F.softplus(a + weights.dt_bias[:, None])
    return [each.transpose(1, 2) for each in (q, k, v, b.sigmoid(), g)]


def _advance(
    s: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor
) -> tuple[Tensor, Tensor]:
    """One chunk's outputs, and the state after it. Inputs are `[spans, heads, tokens, width]`.

    What a token adds to the state depends on what the earlier ones added: a triangular system.
    """
    log_decay = g.double().cumsum(dim=2)  # or a difference of large sums would lose a small decay
    between = (log_decay - log_decay.mT).clamp(max=0).exp().tril().float()
    from_start = log_decay.exp().float()
    unexplained = beta * (v - k @ s * from_start)
    updates = torch.linalg.solve_triangular(
        beta * (k @ k.mT) * between, unexplained, upper=False, unitriangular=True
    )
    y = q @ s * from_start + (q @ k.mT * between) @ updates
    return y, s * from_start[:, :, -1:] + k.mT @ (updates * between[:, :, -1, :, None])
