"""Multi-head latent attention. Ranks divide its heads, and each keeps all latents."""

import torch
from torch import Tensor

from baton.kernels.latent.attention import LatentWeights
from baton.kernels.linear.quantized import dense
from baton.kernels.linear.w8a8 import Input
from baton.models.families.deepseek import LatentAttentionSpec
from baton.models.layers.linear import ColumnLinear, Projection, RowLinear
from baton.models.layers.loader import Loader
from baton.models.layers.norm import Norm
from baton.models.layers.positions import RotaryTables
from baton.models.mixers.base import Mixer
from baton.models.mixers.indexer import Indexer
from baton.models.parallel import Shard
from baton.models.state import LatentSpec
from baton.models.step import Step
from baton.models.traits import NormSpec

_NORM = NormSpec("rms", 1e-6)  # of the two low ranks, whatever the config's rms_norm_eps


class LatentAttention(Mixer[LatentAttentionSpec]):
    """One rank's heads of a multi-head latent attention layer.

    A cached vector is the latent, the rotary key, and then the indexer's key if there is one.
    """

    def __init__(
        self,
        load: Loader,
        spec: LatentAttentionSpec,
        hidden_size: int,
        layer: int,
        rotary: RotaryTables,
    ) -> None:
        own = load.shard.heads(spec.num_heads, spec.num_heads).query
        paired = rotary.paired_order(spec.rotary_dim, spec.interleaved_rope)

        def rows(fixed: int) -> list[int]:
            return [*range(fixed), *(fixed + row for row in paired)]

        dim, rank = spec.key_dim + spec.rotary_dim, spec.query_rank
        held = [head * dim + row for head in own for row in rows(spec.key_dim)]
        first = queries = Projection("q_b_proj" if rank else "q_proj", spec.num_heads * dim, held)
        self._query_up: tuple[Norm, ColumnLinear] | None = None
        if rank:
            first = Projection("q_a_proj", rank, range(rank))
            norm = Norm(load / "q_a_layernorm", _NORM, rank)
            self._query_up = norm, ColumnLinear(load, rank, queries)
        self._width = spec.latent_rank + spec.rotary_dim
        latent = Projection("kv_a_proj_with_mqa", self._width, rows(spec.latent_rank))
        self._down = ColumnLinear(load, hidden_size, first, latent)
        values = range(own.start * spec.value_dim, own.stop * spec.value_dim)
        width = spec.num_heads * spec.value_dim
        self._output = RowLinear(load / "o_proj", width, values, hidden_size, False)

        up, rotations = _read_up(load, spec, own), rotary.table(layer, spec.rotary_dim)
        self._weights = LatentWeights(up, spec.key_dim, rotations, spec.scale, spec.first_key > 0)
        self._indexer = spec.indexer and Indexer(load / "indexer", spec, hidden_size, layer, rotary)
        self.input_type = None if self._indexer else self._down.input_type
        self._kernels, self._layer, self._hidden_size = load.kernels, layer, hidden_size

    @staticmethod
    def state_spec(spec: LatentAttentionSpec, shard: Shard) -> LatentSpec:
        width = spec.latent_rank + spec.rotary_dim + (spec.indexer.head_dim if spec.indexer else 0)
        return LatentSpec(width, spec.num_heads, spec.top_k)

    def __call__(self, x: Input, step: Step, keep: Tensor | None) -> Tensor:
        (vectors, slots, batch), weights = step.latent(self._layer), self._weights
        cache, down = vectors[..., : self._width], self._down(x, step.adapters)
        queries, latents = down[:, : -self._width], down[:, -self._width :]
        self._kernels.store_latents(
            latents, _NORM.eps, weights.rotations, step.positions, slots, cache
        )
        if self._indexer:
            self._indexer.store(x, step.positions, slots, vectors[..., self._width :])
        if step.on_stored:
            step.on_stored(self._layer)
        if keep is not None and not len(keep):
            return down.new_empty(0, self._hidden_size)

        if self._query_up:
            norm, up = self._query_up
            input_type = up.input_type if step.adapters is None else None
            low, _ = norm.for_product(
                queries.contiguous(), None, None if self._indexer else input_type
            )
            queries = up(low, step.adapters)
            if self._indexer:
                batch.selected = self._indexer.select(x, low, vectors[..., self._width :], batch)
        by_head = torch.unflatten(queries, 1, (len(weights.up), -1))
        attended = self._kernels.latent_attention(by_head, cache, weights, batch)
        if keep is not None:
            attended = attended.index_select(0, keep)
        return self._output(attended, step.adapters)


def _read_up(load: Loader, spec: LatentAttentionSpec, heads: range) -> Tensor:
    """`LatentWeights.up`: kv_b_proj, never quantised, times the gain of the latent's norm.

    So latents are cached without that gain, and at a root mean square of one they suit float8.
    """
    width, rank = spec.key_dim + spec.value_dim, spec.latent_rank

    def folded() -> list[Tensor]:
        rows = range(heads.start * width, heads.stop * width)
        matrix = (load.unrounded / "kv_b_proj").matrix(spec.num_heads * width, rank, rows)
        return [dense(matrix) * load.read("kv_a_layernorm.weight", (rank,))]

    return load.stored("kv_b_proj", folded)[0].view(len(heads), width, rank)
