"""Tells the kernels of recurrent layers whose state each token of a batch advances.

A short span is computed token by token. A long one is cut into chunks, each computed as a matrix.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from baton.kernels.attention.plan import Ints, Spans, expand
from baton.kernels.state.rows import MAX_RUN

CHUNK = 64  # tokens
ITEM_WIDTH = 3  # of every list below. An item with 0 tokens is padding.


class RecurrentBatch(NamedTuple):
    """The state block of each token of a batch. A span at position 0 starts from a zero state."""

    spans: Spans
    positions: Tensor  # [tokens]
    # [tokens]: the block of its sequence's state. It is 0, which belongs to nobody, for padding and
    # for tokens past the end of their sequence.
    blocks: Tensor
    short: Tensor  # for each short span: its first token, its number of tokens, and 0
    long: Tensor  # for each long span: the same, and the index of its first chunk
    chunks: Tensor  # for each chunk: its first token, the tokens left in its span, and those before


def plan_recurrent(spans: Spans) -> tuple[Ints, Ints, Ints]:
    """The lists `short`, `long` and `chunks` of a `RecurrentBatch`."""
    items = np.stack((spans.starts, spans.counts, np.zeros_like(spans.counts)), axis=1)
    short, long = items[spans.counts <= MAX_RUN], items[spans.counts > MAX_RUN]
    num_chunks = -(-long[:, 1] // CHUNK)
    long[:, 2] = np.cumsum(num_chunks) - num_chunks
    span, index = expand(num_chunks)
    before = index * CHUNK
    return short, long, np.stack((long[span, 0] + before, long[span, 1] - before, before), axis=1)


def most_items(tokens: int, short_spans: int, long_spans: int) -> tuple[int, int, int]:
    """The lengths that `plan_recurrent`'s lists are padded to in a CUDA graph."""
    return short_spans, long_spans, tokens // CHUNK + long_spans if long_spans else 0
