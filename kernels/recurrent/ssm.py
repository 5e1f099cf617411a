"""The two recurrent parts of a Mamba-2 layer. They have no Triton twin yet, and run as they are on
a GPU, outside CUDA graphs. Both update `state` in place, and compute in float32."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.recurrent.plan import RecurrentBatch
from baton.kernels.recurrent.spans import advance_spans

_CHUNK = 64  # tokens whose interactions are computed as one matrix


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    records: Tensor,
    batch: RecurrentBatch,
) -> Tensor:
    """SiLU of a depthwise convolution over each sequence's tokens.

    x: `[tokens, channels]`
    weight: `[channels, kernel]`
    state: `[blocks, heads, channels / heads * (kernel - 1)]`, each channel's last inputs
    records: `[slots, channels]`
    """

    def advance(states: Sequence[Tensor], x: Tensor) -> tuple[Tensor, list[Tensor]]:
        y, history = convolve(states[0], x, weight, bias)
        return y, [history]

    return advance_spans(advance, [x], [state], [records], batch, torch.zeros_like(x))


def convolve(
    history: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`causal_conv` of `[spans, tokens, channels]`, and each span's history after them."""
    kernel = weight.shape[1]
    inputs = torch.cat((history.reshape(len(x), -1, kernel - 1), x.mT.float()), dim=2)
    y = (inputs.unfold(2, kernel, 1) * weight[:, None]).sum(dim=3).mT
    return F.silu(y if bias is None else y + bias), inputs[..., 1 - kernel :]


def ssd_scan(
    inputs: Sequence[Tensor],
    time_step: tuple[Tensor, float, float],
    a: Tensor,
    state: Tensor,
    records: Tensor,
    batch: RecurrentBatch,
) -> Tensor:
    """For each token and head: `h = exp(dt * a) * h + dt * outer(x, b)`, and the result is `h @ c`.

    inputs: x `[tokens, heads, head_dim]`, like the result; dt `[tokens, heads]`; b and c
        `[tokens, groups, state_size]`, where consecutive heads share a group
    time_step: what is added to dt before its softplus, and its least and greatest value after
    a: `[heads]`, negative
    state: `[blocks, heads, head_dim * state_size]`
    records: `[slots, width]`, for x, dt and b
    """
    _, heads, head_dim = inputs[0].shape

    def advance(states: Sequence[Tensor], *fed: Tensor) -> tuple[Tensor, list[Tensor]]:
        h, outputs = states[0].view(len(fed[0]), heads, head_dim, -1), []
        for x, dt, b, c in zip(*(each.split(_CHUNK, dim=1) for each in fed), strict=True):
            dt = F.softplus(dt.float() + time_step[0]).clamp(*time_step[1:])
            # Each is [spans, heads, tokens, width].
            values = (x * dt[..., None]).transpose(1, 2)
            keys, queries = (
                each.float().repeat_interleave(heads // b.shape[2], dim=2).transpose(1, 2)
                for each in (b, c)
            )
            # In float64, or a difference of large sums would lose the small decay between them.
            log_decay = (dt * a).mT.double().cumsum(dim=2)[..., None]
            between = (log_decay - log_decay.mT).clamp(max=0).exp().tril().float()
            from_start = log_decay.exp().float()
            outputs.append((queries @ keys.mT * between) @ values + queries @ h.mT * from_start)
            h = h * from_start[:, :, -1:] + (values * between[:, :, -1, :, None]).mT @ keys
        return torch.cat(outputs, dim=2).transpose(1, 2), [h]

    parts = records.split_with_sizes([each[0].numel() for each in inputs[:3]], dim=1)
    shaped = [p.view(len(p), *each.shape[1:]) for p, each in zip(parts, inputs, strict=False)]
    out = torch.zeros_like(inputs[0], dtype=torch.float32)
    return advance_spans(advance, inputs, [state], shaped, batch, out)
