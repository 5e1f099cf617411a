"""An RMSNorm of each section of a row on its own."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def section_norm(x: Tensor, widths: Sequence[int], gain: Tensor, eps: float) -> Tensor:
    """An RMSNorm of each section of `[tokens, sum(widths)]`. Only the first width may differ."""
    sections = x.float().split_with_sizes(widths, dim=1)
    normed = torch.cat([F.rms_norm(each, each.shape[1:], eps=eps) for each in sections], dim=1)
    return (normed * gain).to(x.dtype)
