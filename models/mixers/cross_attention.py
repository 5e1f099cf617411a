"""The two kinds of attention in a decoder that reads an encoder's output. See `CrossSpec`."""

import math
import re
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.attention.ranged import KeyRanges
from baton.kernels.attention.rope import rope_and_store
from baton.kernels.linear.w8a8 import Input
from baton.models.families.encoder_decoder import SelfAttentionSpec
from baton.models.layers.linear import ColumnLinear, Projection, RowLinear
from baton.models.layers.loader import Loader
from baton.models.layers.norm import Norm
from baton.models.layers.positions import RotaryTables
from baton.models.mixers.base import Mixer
from baton.models.parallel import Shard
from baton.models.state import CrossSpec
from baton.models.step import Step

_QUERY, _KEY, _VALUE = range(3)


class _Projections:
    """This rank's heads of some of the queries, keys and values, as one product."""

    def __init__(self, load: Loader, spec: SelfAttentionSpec, inputs: int, *planes: int) -> None:
        own, dim = load.shard.heads(spec.num_heads, spec.num_kv_heads), spec.head_dim
        parts, biases = [], []
        for plane in planes:
            count, heads = (spec.num_kv_heads, own.kv) if plane else (spec.num_heads, own.query)
            name, rows = spec.inputs[plane], range(heads.start * dim, heads.stop * dim)
            parts.append(Projection(name, count * dim, rows))
            if spec.qkv_bias and plane == _KEY:
                # It would add the same to all of a query's scores. Whisper has none.
                device, dtype = load.weights.device, load.weights.dtype
                biases.append(torch.zeros(len(rows), device=device, dtype=dtype))
            elif spec.qkv_bias:
                biases.append((load / name).read("bias", (count * dim,), rows))
        self._linear = ColumnLinear(load, inputs, *parts)
        self._bias = torch.cat(biases) if biases else None

    def __call__(self, x: Input) -> Tensor:
        return self._linear(x) if self._bias is None else self._linear(x).add_(self._bias)


class _RangedAttention(Mixer[SelfAttentionSpec]):
    """The base of both kinds of attention. It computes all outputs, so `keep` must be None."""

    def __init__(
        self,
        load: Loader,
        spec: SelfAttentionSpec,
        hidden_size: int,
        layer: int,
        rotary: RotaryTables,
    ) -> None:
        heads, dim = load.shard.heads(spec.num_heads, spec.num_kv_heads).query, spec.head_dim
        part = range(heads.start * dim, heads.stop * dim)
        self._output = RowLinear(
            load / spec.output, spec.num_heads * dim, part, hidden_size, spec.output_bias
        )
        self._scale, self._dim, self._kernels = spec.scale or dim**-0.5, dim, load.kernels
        self._biases = _distance_biases(load, spec, heads)
        self.kv_layer = layer if spec.kv_layer is None else spec.kv_layer

    def _attend(self, queries: Tensor, step: Step, ranges: KeyRanges) -> Tensor:
        state = step.kv(self.kv_layer)
        attended = self._kernels.ranged_attention(
            queries, state.cache, state.attention, ranges, self._scale, self._biases
        )
        return self._output(attended)


class SelfAttention(_RangedAttention):
    def __init__(
        self,
        load: Loader,
        spec: SelfAttentionSpec,
        hidden_size: int,
        layer: int,
        rotary: RotaryTables,
    ) -> None:
        super().__init__(load, spec, hidden_size, layer, rotary)
        self._qkv = _Projections(load, spec, hidden_size, _QUERY, _KEY, _VALUE)
        self._rotations = rotary.table(layer, spec.head_dim) if rotary.rotates else None

    @staticmethod
    def state_spec(spec: SelfAttentionSpec, shard: Shard) -> CrossSpec:
        return CrossSpec(spec.num_heads, spec.num_kv_heads, spec.head_dim)

    def __call__(self, x: Input, step: Step, keep: Tensor | None) -> Tensor:
        assert step.reach is not None
        state = step.kv(self.kv_layer)
        queries = self._kernels.rope_and_store(
            self._qkv(x), self._rotations, step.positions, state.slots, state.cache, None, None
        )
        return self._attend(queries, step, step.reach.own)


class CrossAttention(_RangedAttention):
    def __init__(
        self,
        load: Loader,
        spec: SelfAttentionSpec,
        hidden_size: int,
        layer: int,
        rotary: RotaryTables,
    ) -> None:
        super().__init__(load, spec, hidden_size, layer, rotary)
        self._queries = _Projections(load, spec, hidden_size, _QUERY)
        self._keys_values = _Projections(load, spec, hidden_size, _KEY, _VALUE)
        self._norm = spec.qk_norm
        if spec.qk_norm:
            self._query_norm = Norm(load / "q_norm", spec.qk_norm, spec.head_dim)
            self._key_gain = (load / "k_norm").read("weight", (spec.head_dim,))

    @staticmethod
    def state_spec(spec: SelfAttentionSpec, shard: Shard) -> None:
        return None

    def store(self, encoded: Tensor, slots: Tensor, cache: Tensor) -> None:
        """Writes the keys and values of `encoded`, some of the encoder's output, to `slots`."""
        both = self._keys_values(encoded)
        if self._norm:
            keys = both.view(len(both), 2, -1, self._dim)[:, 0]
            keys.copy_(F.rms_norm(keys, (self._dim,), self._key_gain, self._norm.eps))
        rope_and_store(both, None, slots, slots, cache)

    def __call__(self, x: Input, step: Step, keep: Tensor | None) -> Tensor:
        assert step.reach is not None
        queries = self._queries(x)
        shape = len(queries), -1, self._dim
        if self._norm:
            queries = self._query_norm(queries.view(-1, self._dim))[0]
        return self._attend(queries.view(shape), step, step.reach.encoded)


def _distance_biases(load: Loader, spec: SelfAttentionSpec, heads: range) -> Tensor | None:
    """T5's scores by head and distance. Far distances share buckets, spaced logarithmically."""
    if spec.distance_buckets is None:
        return None
    count, farthest = spec.distance_buckets
    distances, exact = torch.arange(farthest + 1), count // 2
    spread = (distances.clamp(min=exact) / exact).log() / math.log(farthest / exact)
    far = (exact + (spread * (count - exact)).long()).clamp(max=count - 1)
    first_layer = replace(load, prefix=re.sub(r"\d+", "0", load.prefix, count=1))
    table = first_layer.read("relative_attention_bias.weight", (count, spec.num_heads), heads, 1)
    return table[torch.where(distances < exact, distances, far)].T.float().contiguous()
