"""The selective scan of Mamba and Mamba-2."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.recurrent.plan import CHUNK, RecurrentBatch
from baton.kernels.recurrent.spans import advance_spans


class SsmInputs(NamedTuple):
    """The inputs of the selective scan. Each has a row for each token, of any stride."""

    x: Tensor  # [tokens, heads * head_dim]
    bc: Tensor  # [tokens, groups * 2 * state_size]: each group's B, then its C
    dt: Tensor  # [tokens, heads]
    gate: Tensor  # like x


class SsmWeights(NamedTuple):
    """One rank's parameters, in float32. Consecutive heads share a group.

    In Mamba-2, a head's whole state decays at one rate. In Mamba, a head is a single channel with
    a rate for each value of its state, and there is one group.
    """

    decay: Tensor  # [heads, 1] or [heads, state_size], negative
    dt_bias: Tensor  # [heads]
    skip: Tensor  # [heads]
    state_size: int
    time_step_limit: tuple[float, float] = (0.0, torch.inf)


def selective_scan(
    inputs: SsmInputs, weights: SsmWeights, state: Tensor, records: Tensor, batch: RecurrentBatch
) -> Tensor:
    """Advances `state` in place, and returns `(h @ C + skip * x) * silu(gate)` of each head.

    For each token, `h = exp(step * decay) * h + step * outer(x, B)`, where `step` is
    `softplus(dt + dt_bias)` within its limits.

    state: `[blocks, ...]` in float32; a block is a dense `[heads, head_dim, state_size]`
    records: `[slots, width]`, for x, bc and dt
    returns: `[tokens, heads * head_dim]`
    """
    (heads, decays), size = weights.decay.shape, weights.state_size

    def advance(before: Sequence[Tensor], *fed: Tensor) -> tuple[Tensor, list[Tensor]]:
        x, bc, dt = (each.float() for each in fed)
        x, (b, c) = x.view(*dt.shape, -1), bc.view(*dt.shape[:2], -1, 2, size).unbind(3)
        step = F.softplus(dt + weights.dt_bias).clamp(*weights.time_step_limit)[..., None]
        h, outputs = before[0].view(len(x), heads, -1, size), []
        scan = _by_chunk if decays == 1 and x.shape[1] > 1 else _by_token
        chunks = (torch.split(each, CHUNK, dim=1) for each in (x, b, c, step))
        for chunk in zip(*chunks, strict=True):
            y, h = scan(h, weights.decay, *chunk)
            outputs.append(y)
        return (torch.cat(outputs, dim=1) + weights.skip[:, None] * x).flatten(2), [h]

    recorded = records.split_with_sizes([each.shape[1] for each in inputs[:3]], dim=1)
    out = state.new_zeros(inputs.x.shape)
    advance_spans(advance, inputs[:3], [state], recorded, batch, out)
    return (out * F.silu(inputs.gate.float())).to(inputs.x.dtype)


def _by_token(
    h: Tensor, decay: Tensor, x: Tensor, b: Tensor, c: Tensor, step: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs, and `h` after them. Inputs are `[spans, tokens, heads or groups, width]`."""
    shape, grouped, outputs = h.shape, (len(h), b.shape[2], -1, h.shape[3]), []
    for index in range(x.shape[1]):
        added = (x[:, index] * step[:, index]).view(*grouped[:3], 1)
        h = h.view(shape) * (step[:, index] * decay).exp()[:, :, None]
        h = h.view(grouped).addcmul_(added, b[:, index, :, None])
        outputs.append(h @ c[:, index, :, :, None])
    return torch.stack(outputs, dim=1).view(x.shape), h.view(shape)


def _by_chunk(
    h: Tensor, decay: Tensor, x: Tensor, b: Tensor, c: Tensor, step: Tensor
) -> tuple[Tensor, Tensor]:
    """`_by_token` as products of matrices, which needs one rate of decay for each head."""
    values = (x * step).transpose(1, 2)  # like the next two, [spans, heads, tokens, width]
    b, c = (each.repeat_interleave(len(decay) // b.shape[2], 2).transpose(1, 2) for each in (b, c))
    # In float64, or a difference of large sums would lose the small decay between them.
    log_decay = (step * decay).transpose(1, 2).double().cumsum(dim=2)
    between = (log_decay - log_decay.mT).clamp(max=0).exp().tril().float()
    from_start = log_decay.exp().float()
    y = (c @ b.mT * between) @ values + c @ h.mT * from_start
    h = h * from_start[:, :, -1:] + (values * between[:, :, -1, :, None]).mT @ b
    return y.transpose(1, 2), h
