"""A step's masks on the device. They lie at fixed addresses, so a graph can apply them."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from baton.engine.execution.rank import Rank
from baton.kernels.state.cache import staged, upload
from baton.kernels.state.rows import Samples
from baton.proto.steps import Steering


class Masks:
    def __init__(self, rank: Rank, samples: int, vocab_size: int) -> None:
        self._rank = rank
        words = -(-vocab_size // 32)
        self._masks = torch.empty(samples, words, dtype=torch.int32, device=rank.device)
        self._mask_rows = torch.full((samples,), -1, dtype=torch.int32, device=rank.device)

    def apply(self, logits: Tensor) -> None:
        """Masks `logits` in place. Outside `holding`, it changes nothing."""
        self._rank.kernels.mask_logits(logits, self._masks, self._mask_rows[: len(logits)])

    @contextmanager
    def holding(self, steering: Steering, samples: Samples) -> Iterator[None]:
        """Sets the masks for the sampling enqueued inside. A span that sits out adds no token."""
        device = self._rank.device
        if count := len(steering.masked):
            masks = np.frombuffer(steering.masks, np.int32).reshape(count, -1)
            mask_rows = np.full(len(self._mask_rows), -1, np.int32)
            mask_rows[steering.masked] = range(count)
            self._masks[:count].copy_(staged(masks.copy(), device), non_blocking=True)
            self._mask_rows.copy_(staged(mask_rows, device), non_blocking=True)
        if steering.sitting_out:
            absent = upload(np.array(steering.sitting_out), device)
            runs = samples.runs[absent]
            samples.runs.index_fill_(0, absent, 0)
        yield
        if steering.sitting_out:  # the next step may use the same batch
            samples.runs.index_copy_(0, absent, runs)
        if count:
            self._mask_rows.fill_(-1)
