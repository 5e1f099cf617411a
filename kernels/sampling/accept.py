"""Extending the rows with a step's samples: acceptance of drafts, and the stop checks."""

import torch
from torch import Tensor

from baton.kernels.state.rows import MAX_RUN, Rows, Samples


def accept(tokens: Tensor, rows: Rows, samples: Samples) -> Tensor:
    """Appends each run's tokens to its row, and returns how many, at the run's first sample.

    A sample counts only if the drafts before it equal the samples before it. So a run gives its
    tokens up to and including the first that differs from its draft or ends the sequence.
    """
    row = samples.rows
    first = ((samples.runs > 0) & (rows.length[row] < rows.limit[row])).nonzero()
    row, step = row[first], torch.arange(MAX_RUN, device=tokens.device)
    positions = rows.length[row] + step
    drawn = tokens[(first + step).clamp(max=len(tokens) - 1)]
    ends = (drawn[..., None] == rows.stop_ids[row]).any(-1) | (positions + 1 >= rows.limit[row])
    is_last = ends | (drawn != rows.tokens[row, positions]) | (step + 1 >= samples.runs[first])
    last = is_last.int().argmax(dim=1, keepdim=True)

    rows.tokens[row, positions.gather(1, last)] = drawn.gather(1, last)
    rows.length[row] += last.int() + 1
    rows.limit[row[ends.gather(1, last)]] = 0
    return torch.zeros_like(tokens).index_put_((first,), last.int() + 1)
