"""The recurrent part of a Gated DeltaNet layer: convolution, gated delta rule and gated norm."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.recurrent.plan import CHUNK, RecurrentBatch
from baton.kernels.recurrent.ssm import causal_conv, equal_spans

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


def gated_delta(
    x: Tensor,
    rates: Tensor,
    weights: DeltaWeights,
    conv_state: Tensor,
    state: Tensor,
    batch: RecurrentBatch,
) -> Tensor:
    """Advances both states in place, and returns `rms_norm(q @ S) * silu(gate)` of each head.

    For each token, `S *= exp(g)` and then `S += beta * outer(k, v - k @ S)`, where q and k have
    length 1 but q is scaled as in attention, `beta = sigmoid(b)` and
    `g = decay * softplus(a + dt_bias)`.

    x: `[tokens, channels + value heads * value_dim]`: the convolution's inputs, then the gates
    rates: `[tokens, 2 * value heads]`: b, then a. Rows of this and of `x` may have any stride.
    conv_state: `[blocks, key heads, channels / key heads * (kernel - 1)]` in float32
    state: `[blocks, value heads, key_dim * value_dim]` in float32
    returns: `[tokens, value heads * value_dim]`
    """
    key_dim, value_dim, heads = weights.key_dim, len(weights.gain), len(weights.decay)
    inputs, gate = x.split_with_sizes([len(weights.conv), heads * value_dim], dim=1)
    convolved = causal_conv(inputs, weights.conv, None, conv_state, batch).float()
    convolved = convolved.view(len(x), heads // weights.group, -1)
    q, k, v = convolved.split_with_sizes([key_dim, key_dim, weights.group * value_dim], dim=2)
    q, k = (
        (each * torch.rsqrt(each.square().sum(2, True) + L2_EPS)).repeat_interleave(
            weights.group, 1
        )
        for each in (q, k)
    )
    q, v = q * key_dim**-0.5, v.reshape(len(x), heads, value_dim)
    b, a = rates.float()[..., None].chunk(2, dim=1)
    beta, g = b.sigmoid(), weights.decay[:, None] * F.softplus(a + weights.dt_bias[:, None])

    out = torch.zeros_like(v)
    for tokens, blocks, before in equal_spans(state, batch):
        s = before.view(len(blocks), heads, key_dim, value_dim)
        for chunk in torch.split(tokens, CHUNK, dim=1):
            y, s = _advance(s, *(each[chunk].transpose(1, 2) for each in (q, k, v, beta, g)))
            out[chunk] = y.transpose(1, 2)
        state[blocks] = s.flatten(2)
    normed = F.rms_norm(out, (value_dim,), weights.gain.float(), weights.eps)
    return (normed.flatten(1) * F.silu(gate.float())).to(x.dtype)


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
