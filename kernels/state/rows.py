"""The state of the running sequences, one fixed row each, as kernels see it.

The host runs a step ahead, so it does not know a sequence's newest tokens, or even how many there
are. It therefore names a token by its row and its offset from the row's `length`.
"""

from typing import NamedTuple

from torch import Tensor

# Block 0 of a cache belongs to nobody. Tokens that are padding, or that lie past the end of their
# sequence, write there, so no kernel needs a mask for them.
TRASH_SLOT = 0
# The most tokens of one row that a step may sample: its drafts and one more.
MAX_RUN = 16
STOP_IDS_WIDTH = 128


class Rows(NamedTuple):
    """Column views of one `[rows, width]` tensor, so they all have the same row stride."""

    length: Tensor  # tokens known, prompt included; `tokens` may hold drafts after them
    limit: Tensor  # the length at which the sequence ends; 0 once it has, and in an unused row
    prompt_length: Tensor
    min_length: Tensor  # stop tokens are banned at positions below this
    seed_low: Tensor
    seed_high: Tensor
    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # 0 keeps all
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    num_biases: Tensor
    bias_ids: Tensor  # [rows, most biases]
    bias_values: Tensor  # [rows, most biases]
    stop_ids: Tensor  # [rows, STOP_IDS_WIDTH], padded with -1
    block_table: Tensor  # [rows, most blocks]
    tokens: Tensor  # [rows, context + MAX_RUN]

    @property
    def stride(self) -> int:
        return self.length.stride(0)


class Samples(NamedTuple):
    """Which tokens a step draws: int32 vectors with one entry for each row of logits."""

    rows: Tensor
    offsets: Tensor  # the drawn token's position, less its row's length
    choices: Tensor  # with the seed and the position, this decides the noise
    # A run is the consecutive samples that may extend one row: 1 + its drafts. Its first sample
    # holds its size; all other samples hold 0.
    runs: Tensor
