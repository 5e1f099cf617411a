"""Snapshots of recurrent state after long spans, taken without the host knowing which are due."""

from torch import Tensor

from baton.kernels.recurrent.plan import SpanItem


def save_snapshots(states: Tensor, spans: Tensor) -> None:
    """Copies the `block` of each `SpanItem` to its `snapshot_block`, unless the latter is 0.

    states: `[layers, blocks, heads, width]`, dense within a block of a layer
    """
    span = SpanItem(*spans.unbind(1))
    due = span.snapshot_block > 0
    states[:, span.snapshot_block[due]] = states[:, span.block[due]]
