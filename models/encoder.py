"""The model of every family that an `EncoderSpec` describes. It remembers nothing between steps."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.attention.packed import Bounds
from baton.models.encoder_spec import EncoderSpec
from baton.models.layers.embedding import Embedding
from baton.models.layers.linear import ColumnLinear, Projection, RowLinear
from baton.models.layers.loader import Loader
from baton.models.layers.norm import Norm
from baton.models.layers.positions import RotaryTables
from baton.models.mlp.dense import DenseMlp

_MPNET_BUCKETS, _MPNET_REACH = 32, 128  # fixed in transformers, whatever the config says


class PackedInputs(NamedTuple):
    """Inputs end to end. Each tensor is `[tokens]` in int32."""

    token_ids: Tensor
    positions: Tensor  # rows of the position table
    token_types: Tensor  # 1 in the second text of a pair
    bounds: Bounds


class Encoder:
    """One rank's part of the model. Its steps are recorded in CUDA graphs, as a `Model`'s are."""

    def __init__(self, load: Loader, spec: EncoderSpec, context: int) -> None:
        names, hidden, config = spec.names, spec.hidden_size, spec.config
        load = replace(load, weights=load.weights.renamed(_modern_name))
        body = load.find((names.body, ""), f"{names.embedding}.weight")
        self._embedding = Embedding(body / names.embedding, spec.vocab_size, hidden)
        self._positions = self._token_types = None
        if names.positions:
            shape = config.max_position_embeddings, hidden
            self._positions = (body / names.positions).read("weight", shape)
        if names.token_types:
            shape = config.type_vocab_size, hidden
            table = (body / names.token_types).read("weight", shape)
            self._token_types = table.expand(max(len(table), 2), -1).contiguous()
        self._first_norm = Norm(body / names.embedding_norm, spec.norm, hidden)
        self._final_norm = None
        if names.final_norm:
            self._final_norm = Norm(body / names.final_norm, spec.norm, hidden)

        bias, heads = None, config.num_attention_heads
        if names.relative_bias:
            shape = config.relative_attention_num_buckets, heads
            own = load.shard.heads(heads, heads).query
            table = (body / names.relative_bias).float32.read("weight", shape, own, dim=1)
            bias = relative_bias(table, _MPNET_BUCKETS, _MPNET_REACH)
        rotary = RotaryTables(spec, context, load.weights.device)
        self._layers = [
            _Layer(body / f"{names.layers}.{index}", spec, index, rotary, bias)
            for index in range(spec.layers)
        ]

    def forward(self, inputs: PackedInputs) -> Tensor:
        """The final hidden state of every token."""
        x, added = self._embedding(inputs.token_ids), None
        if self._token_types is not None:
            x = x + F.embedding(inputs.token_types, self._token_types)
        if self._positions is not None:
            added = F.embedding(inputs.positions, self._positions)
        x, residual = self._first_norm(x, added)[0], None
        for layer in self._layers:
            x, residual = layer(x, residual, inputs)
        return self._final_norm(x, residual)[0] if self._final_norm else x


class _Layer:
    """One layer of an encoder: attention, then an MLP.

    Its input, and its output, is `x` plus any `residual`. Only a pre-norm layer leaves one.
    """

    def __init__(
        self, load: Loader, spec: EncoderSpec, index: int, rotary: RotaryTables, bias: Tensor | None
    ) -> None:
        names, hidden = spec.names, spec.hidden_size
        self._attention = _Attention(load, spec, index, rotary, bias)
        self._attention_norm = None
        if index or not spec.pre_norm:
            self._attention_norm = Norm(load / names.attention_norm, spec.norm, hidden)
        self._mlp = DenseMlp(load / spec.mlp.name, spec.mlp, hidden)
        self._mlp_norm = Norm(load / names.mlp_norm, spec.norm, hidden)
        self._pre_norm = spec.pre_norm

    def __call__(
        self, x: Tensor, residual: Tensor | None, inputs: PackedInputs
    ) -> tuple[Tensor, Tensor | None]:
        if self._pre_norm:
            x, residual = self._attention_norm(x, residual) if self._attention_norm else (x, x)
            x, residual = self._mlp_norm(self._attention(x, inputs), residual)
            return self._mlp(x, None), residual
        assert self._attention_norm is not None
        x = self._attention_norm(self._attention(x, inputs), x)[0]
        return self._mlp_norm(self._mlp(x, None), x)[0], None


class _Attention:
    def __init__(
        self, load: Loader, spec: EncoderSpec, index: int, rotary: RotaryTables, bias: Tensor | None
    ) -> None:
        names, hidden, heads = spec.names, spec.hidden_size, spec.config.num_attention_heads
        own, dim = load.shard.heads(heads, heads).query, hidden // heads
        rows = range(own.start * dim, own.stop * dim)
        parts = [Projection(name, hidden, rows) for name in names.qkv]
        if len(parts) == 1:
            thirds = (range(n * hidden + rows.start, n * hidden + rows.stop) for n in range(3))
            parts = [Projection(names.qkv[0], 3 * hidden, third) for third in thirds]
        self._qkv = ColumnLinear(load, hidden, *parts, bias=spec.attention_bias)
        self._output = RowLinear(load / names.output, hidden, rows, hidden, spec.attention_bias)
        self._rotations = rotary.table(index, dim) if rotary.rotates else None
        # To the RoPE kernel, keys are further queries, and this is a cache with no KV heads. Its
        # one block has a slot for every position.
        shape, weights = (2, 1, 0, rotary.context, dim), load.weights
        self._no_cache = torch.empty(shape, device=weights.device, dtype=weights.dtype)
        self._scoring = dim**-0.5, spec.windows[index] if spec.windows else 0, bias
        self._kernels, self._shape = load.kernels, (len(own), dim)

    def __call__(self, x: Tensor, inputs: PackedInputs) -> Tensor:
        qkv = self._qkv(x).view(len(x), 3, *self._shape)
        queries, keys, values = qkv.unbind(1)
        if self._rotations is not None:
            positions = inputs.positions
            queries, keys = self._kernels.rope_and_store(
                *(qkv[:, :2].flatten(1), self._rotations, positions, positions, self._no_cache),
                *(None, None),
            ).chunk(2, dim=1)
        out = self._kernels.packed_attention(queries, keys, values, inputs.bounds, *self._scoring)
        return self._output(out.flatten(1))


def relative_bias(table: Tensor, buckets: int, reach: int) -> Tensor:
    """The `bias` of `packed_attention`, from T5's or MPNet's `[buckets, heads]`.

    Half of the buckets are for earlier keys. In each half, the first half is for one distance
    each, and the rest widen geometrically up to `reach`.
    """
    half, exact = buckets // 2, buckets // 4
    offsets = torch.arange(-reach, reach + 1)
    distances = offsets.abs()
    share = (distances.clamp(min=exact) / exact).log() / math.log(reach / exact)
    far = (exact + (share * (half - exact)).long()).clamp(max=half - 1)
    chosen = torch.where(distances < exact, distances, far) + half * (offsets > 0)
    return table[chosen.to(table.device)].T.contiguous()


def _modern_name(name: str) -> str:
    """Renames a norm's parameters from TensorFlow's names, which early BERT checkpoints have."""
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
