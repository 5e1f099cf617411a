"""The indexer of DeepSeek's sparse attention. Every rank runs all of it."""

from dataclasses import replace

import torch
from torch import Tensor

from baton.kernels.latent.plan import LatentBatch
from baton.kernels.linear.w8a8 import Input
from baton.models.families.deepseek import LatentAttentionSpec
from baton.models.layers.linear import ColumnLinear, Projection
from baton.models.layers.loader import Loader
from baton.models.layers.positions import RotaryTables

_NORM_EPS = 1e-6


class Indexer:
    """Selects the keys that each token attends to under sparse attention.

    The checkpoint's positive factors of all scores are left out, as they change no selection.
    """

    def __init__(
        self,
        load: Loader,
        attention: LatentAttentionSpec,
        hidden_size: int,
        layer: int,
        rotary: RotaryTables,
    ) -> None:
        load, spec, turning = replace(load, adapters=None), attention.indexer, attention.rotary_dim
        assert spec is not None
        heads, dim = spec.num_heads, spec.head_dim
        # The kernels want the rotary values last.
        order = [*range(turning, dim), *rotary.paired_order(turning, spec.interleaved_rope)]
        rows = [head * dim + row for head in range(heads) for row in order]
        queries = Projection("wq_b", heads * dim, rows)
        self._queries = ColumnLinear(load, attention.query_rank, queries)
        self._key = ColumnLinear(load, hidden_size, Projection("wk", dim, order))
        self._gain, self._bias = (
            load.rows(f"k_norm.{x}", (dim,), order) for x in ("weight", "bias")
        )
        self._head_weights = ColumnLinear.replicated(load, "weights_proj", hidden_size, heads)
        self._rotations, self._kernels, self._dim = rotary.table(layer, turning), load.kernels, dim

    def store(self, x: Input, positions: Tensor, slots: Tensor, cache: Tensor) -> None:
        keys, _ = self._kernels.add_norm(self._key(x), None, self._gain, self._bias, _NORM_EPS)
        self._kernels.store_latents(keys, None, self._rotations, positions, slots, cache)

    def select(self, x: Input, low_rank: Input, cache: Tensor, batch: LatentBatch) -> Tensor:
        """Computes `LatentBatch.selected`. `low_rank` is the input of the attention's queries."""
        queries = torch.unflatten(self._queries(low_rank), 1, (-1, self._dim))
        weights = self._head_weights(x)
        return self._kernels.select_keys(queries, weights, self._rotations, cache, batch)
