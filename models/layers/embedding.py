"""The token embedding. Each rank holds a range of the vocabulary."""

from torch import Tensor

from baton.kernels.linear.panels import Table
from baton.models.layers.loader import Loader


def read_table(load: Loader, vocab_size: int, hidden_size: int) -> Table:
    """This rank's rows of an embedding or an LM head. A GPU's kernels dequantise them."""
    rows = load.shard.part(vocab_size)
    return load.kernels.pack_table(load.unrounded.matrix(vocab_size, hidden_size, rows))


class Embedding:
    def __init__(self, load: Loader, vocab_size: int, hidden_size: int) -> None:
        self._shard, self._part = load.shard, load.shard.part(vocab_size)
        self._look_up = load.kernels.look_up
        (self.weight,) = load.stored("table", lambda: [read_table(load, vocab_size, hidden_size)])

    def __call__(self, ids: Tensor) -> Tensor:
        if self._shard.size == 1:
            return self._look_up(ids, self.weight)
        rows = (ids - self._part.start).clamp(0, len(self._part) - 1)
        is_held = rows == ids - self._part.start
        return self._shard.all_reduce(self._look_up(rows, self.weight) * is_held[:, None])
