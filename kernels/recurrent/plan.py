"""Tells the kernels of recurrent layers whose state each token of a batch advances."""

from typing import NamedTuple

from torch import Tensor

from baton.kernels.attention.plan import Spans


class RecurrentBatch(NamedTuple):
    """The state block of each token of a batch. A span at position 0 starts from a zero state."""

    spans: Spans
    positions: Tensor  # [tokens]
    # [tokens]: the block of its sequence's state. It is 0, which belongs to nobody, for padding and
    # for tokens past the end of their sequence.
    blocks: Tensor
