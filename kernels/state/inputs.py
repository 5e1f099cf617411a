"""A step's inputs, from the rows."""

import torch
from torch import Tensor

from baton.kernels.state.rows import TRASH_SLOT, Rows


def prepare_inputs(
    rows: Rows, token_rows: Tensor, offsets: Tensor, block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The id, position and cache slot of each token.

    A sequence's last token is never fed to the model, so positions end at `limit - 2`. A token
    outside them is moved to the nearest one, which keeps its attention inside the row's own KV.
    """
    wanted = rows.length[token_rows] + offsets
    end = rows.limit[token_rows] - 1
    positions = torch.minimum(wanted, end - 1).clamp(min=0)
    blocks = rows.block_table[token_rows, positions // block_size]
    slots = blocks * block_size + positions % block_size
    slots = torch.where((wanted >= 0) & (wanted < end), slots, TRASH_SLOT)
    return rows.tokens[token_rows, positions], positions, slots
