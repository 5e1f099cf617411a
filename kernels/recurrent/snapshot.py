"""Snapshots of recurrent state, taken without the host knowing which are due."""

from torch import Tensor


def copy_states(states: Tensor, sources: Tensor, targets: Tensor) -> None:
    """Copies each block of `sources` to that of `targets`, unless the latter is 0.

    states: `[layers, blocks, heads, width]`, dense within a block of a layer
    """
    due = targets > 0
    states[:, targets[due]] = states[:, sources[due]]
