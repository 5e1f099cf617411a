"""The LM head. Each rank holds a range of the vocabulary."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from baton.kernels.linear.packed import Weight
from baton.kernels.linear.panels import Panels, Table
from baton.kernels.linear.quantized import Matrix
from baton.models.layers.loader import Loader


class LMHead:
    """Gives every rank the logits of the whole vocabulary, so that all ranks sample alike."""

    def __init__(
        self,
        load: Loader,
        table: Callable[[], Table | Matrix],
        vocab_size: int,
        biased: Loader | None = None,
    ) -> None:
        """`table` reads this rank's rows. It is not called if the weight store has them.

        `biased` is the module that has the head's bias, if there is one.
        """

        def packed() -> list[Weight]:
            rows = table()
            return [rows if isinstance(rows, Panels) else load.kernels.pack_weight(rows)]

        (self._weight,) = load.stored("head", packed)
        self._linear, self._shard = load.kernels.linear, load.shard
        part = load.shard.part(vocab_size)
        self._bias = biased.read("bias", (vocab_size,), part) if biased else None
        self._padding = (part.start, vocab_size - part.stop)

    def __call__(self, states: Tensor) -> Tensor:
        logits = self._linear(states, self._weight, self._bias)
        return (
            self._shard.all_reduce(F.pad(logits, self._padding)) if self._shard.size > 1 else logits
        )
