"""The short causal convolution with which Mamba and Gated DeltaNet layers begin."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.recurrent.plan import RecurrentBatch
from baton.kernels.recurrent.spans import advance_spans


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Sequence[Tensor],
    records: Tensor,
    batch: RecurrentBatch,
) -> Tensor:
    """SiLU of a depthwise convolution over each sequence's tokens. Advances `states` in place.

    x: `[tokens, channels]`, like the result. Its rows may have any stride.
    weight: `[channels, kernel]`
    states: one or two `[blocks, heads, width]` in float32. Together they hold each channel's last
        `kernel - 1` inputs.
    records: `[slots, channels]`
    """

    def advance(before: Sequence[Tensor], x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        sections = [each.flatten(1) for each in before]
        y, history = convolve(torch.cat(sections, dim=1), x, weight, bias)
        return y, history.flatten(1).split_with_sizes([each.shape[1] for each in sections], dim=1)

    return advance_spans(advance, [x], states, [records], batch, x.new_zeros(x.shape))


def convolve(
    history: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`causal_conv` of `[spans, tokens, channels]`, and each span's history after them."""
    kernel = weight.shape[1]
    inputs = torch.cat((history.reshape(len(x), -1, kernel - 1), x.mT.float()), dim=2)
    y = (inputs.unfold(2, kernel, 1) * weight[:, None]).sum(dim=3).mT
    return F.silu(y if bias is None else y + bias), inputs[..., 1 - kernel :]
