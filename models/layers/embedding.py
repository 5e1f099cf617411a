"""The token embedding. Each rank holds a range of the vocabulary."""

import torch.nn.functional as F
from torch import Tensor

from baton.kernels.linear.quantized import dense
from baton.models.layers.loader import Loader


def read_table(load: Loader, vocab_size: int, hidden_size: int) -> Tensor:
    """This rank's rows of an embedding or an LM head, dequantised if need be."""
    return dense(load.unrounded.matrix(vocab_size, hidden_size, load.shard.part(vocab_size)))


class Embedding:
    def __init__(self, load: Loader, vocab_size: int, hidden_size: int) -> None:
        self._shard, self._part = load.shard, load.shard.part(vocab_size)
        (self.weight,) = load.stored("table", lambda: [read_table(load, vocab_size, hidden_size)])

    def __call__(self, ids: Tensor) -> Tensor:
        if self._shard.size == 1:
            return F.embedding(ids, self.weight)
        rows = (ids - self._part.start).clamp(0, len(self._part) - 1)
        is_held = rows == ids - self._part.start
        return self._shard.all_reduce(F.embedding(rows, self.weight) * is_held[:, None])
