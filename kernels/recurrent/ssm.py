"""The two recurrent parts of a Mamba-2 layer. They have no Triton twin yet, and run as they are on
a GPU, outside CUDA graphs. Both update `state` in place, and compute in float32."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.recurrent.plan import RecurrentBatch

_CHUNK = 64  # tokens whose interactions are computed as one matrix


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, batch: RecurrentBatch
) -> Tensor:
    """SiLU of a depthwise convolution over each sequence's tokens.

    x: `[tokens, channels]`
    weight: `[channels, kernel]`
    state: `[blocks, heads, channels / heads * (kernel - 1)]`, each channel's last inputs
    """
    out, kernel = torch.empty_like(x), weight.shape[1]
    for tokens, blocks, before in equal_spans(state, batch):
        inputs = torch.cat((before.view(len(blocks), -1, kernel - 1), x[tokens].mT.float()), dim=2)
        state[blocks] = inputs[..., 1 - kernel :].reshape(before.shape).to(state.dtype)
        y = (inputs.unfold(2, kernel, 1) * weight[:, None]).sum(dim=3).mT
        out[tokens] = F.silu(y if bias is None else y + bias).to(x.dtype)
    return out


def ssd_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor, batch: RecurrentBatch
) -> Tensor:
    """For each token and head: `h = exp(dt * a) * h + dt * outer(x, b)`, and the result is `h @ c`.

    x, and the result: `[tokens, heads, head_dim]`
    dt: `[tokens, heads]` in float32
    a: `[heads]`, negative
    b, c: `[tokens, groups, state_size]`; consecutive heads share a group
    state: `[blocks, heads, head_dim * state_size]`
    """
    _, heads, head_dim = x.shape
    out = torch.empty_like(x, dtype=torch.float32)
    for tokens, blocks, before in equal_spans(state, batch):
        h = before.view(len(blocks), heads, head_dim, -1)
        for chunk in torch.split(tokens, _CHUNK, dim=1):
            # Each is [spans, heads, tokens, width].
            inputs = (x[chunk] * dt[chunk][..., None]).transpose(1, 2)
            keys, queries = (
                each[chunk].float().repeat_interleave(heads // b.shape[1], dim=2).transpose(1, 2)
                for each in (b, c)
            )
            # In float64, or a difference of large sums would lose the small decay between them.
            log_decay = (dt[chunk] * a).mT.double().cumsum(dim=2)[..., None]
            between = (log_decay - log_decay.mT).clamp(max=0).exp().tril().float()
            from_start = log_decay.exp().float()
            y = (queries @ keys.mT * between) @ inputs + queries @ h.mT * from_start
            out[chunk] = y.transpose(1, 2)
            h = h * from_start[:, :, -1:] + (inputs * between[:, :, -1, :, None]).mT @ keys
        state[blocks] = h.flatten(2).to(state.dtype)
    return out


def equal_spans(state: Tensor, batch: RecurrentBatch) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each set of equally long spans: `[spans, count]` tokens, their blocks, and the states."""
    starts, counts = batch.spans.starts, batch.spans.counts
    for count in np.unique(counts):
        indices = starts[counts == count, None] + np.arange(count)
        tokens = torch.as_tensor(indices, device=state.device)
        blocks, is_new = batch.blocks[tokens[:, 0]], batch.positions[tokens[:, 0]] == 0
        yield tokens, blocks, state[blocks].float().masked_fill_(is_new[:, None, None], 0)
