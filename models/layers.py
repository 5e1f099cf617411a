"""The parts of a decoder. Each says, as it loads a parameter, which slice of it this rank holds."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from baton.kernels.attention_plan import AttentionBatch
from baton.kernels.backend import Kernels
from baton.models.parallel import Shard
from baton.models.spec import ModelSpec
from baton.models.weights import Weights
from baton.proto.errors import SetupError


@dataclass(frozen=True)
class Loader:
    """What a layer needs to build itself. `loader / "name"` goes down into a module."""

    weights: Weights
    kernels: Kernels
    shard: Shard
    fp8_kv: bool = False
    prefix: str = ""

    def __truediv__(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.weights.has(self.prefix + name)

    def read(
        self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0
    ) -> Tensor:
        return self.weights.read(self.prefix + name, shape, part, dim)


class Tokens(NamedTuple):
    """The tokens of one forward pass."""

    ids: Tensor
    positions: Tensor
    slots: Tensor
    attention: AttentionBatch


class Outputs(NamedTuple):
    """Some of the outputs of one stored projection."""

    name: str
    total: int
    part: range
    scale: float = 1


class ColumnLinear:
    """Several projections of one input, stacked. A rank computes its own outputs."""

    def __init__(self, load: Loader, inputs: int, *outputs: Outputs, bias: bool = False) -> None:
        def stacked(kind: str, *shape: int) -> Tensor:
            parts = [
                load.read(f"{o.name}.{kind}", (o.total, *shape), o.part).mul_(o.scale)
                for o in outputs
            ]
            return torch.cat(parts)

        self.weight = load.kernels.pack_weight(stacked("weight", inputs))
        self.bias = stacked("bias") if bias else None
        self._linear = load.kernels.linear

    @classmethod
    def whole(
        cls, load: Loader, name: str, inputs: int, outputs: int, bias: bool = False
    ) -> "ColumnLinear":
        """Every rank computes all outputs."""
        return cls(load, inputs, Outputs(name, outputs, range(outputs)), bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x, self.weight, self.bias)


class RowLinear:
    """A rank holds `part` of the inputs, and the ranks' results are added up."""

    def __init__(
        self, load: Loader, inputs: int, part: range, outputs: int, bias: bool, scale: float = 1
    ) -> None:
        weight = load.read("weight", (outputs, inputs), part, dim=1).mul_(scale)
        self._weight = load.kernels.pack_weight(weight)
        self._bias = load.read("bias", (outputs,)) if bias and load.shard.rank == 0 else None
        self._linear, self._shard = load.kernels.linear, load.shard

    def __call__(self, x: Tensor) -> Tensor:
        return self._shard.sum(self._linear(x, self._weight, self._bias))


class Embedding:
    """A rank holds a range of the vocabulary."""

    def __init__(self, load: Loader, vocab_size: int, hidden_size: int) -> None:
        self._shard, self._part = load.shard, load.shard.part(vocab_size)
        self.weight = load.read("weight", (vocab_size, hidden_size), self._part)

    def __call__(self, ids: Tensor) -> Tensor:
        if self._shard.size == 1:
            return F.embedding(ids, self.weight)
        own = (ids - self._part.start).clamp(0, len(self._part) - 1)
        mine = own == ids - self._part.start
        return self._shard.sum(F.embedding(own, self.weight) * mine[:, None])


class Unembedding:
    """Logits over the whole vocabulary on every rank, so that all ranks sample alike."""

    def __init__(self, load: Loader, table: Embedding, vocab_size: int) -> None:
        self._weight = load.kernels.pack_weight(table.weight)
        self._linear, self._shard = load.kernels.linear, load.shard
        part = load.shard.part(vocab_size)
        self._others = (part.start, vocab_size - part.stop)

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self._linear(hidden, self._weight, None)
        return self._shard.sum(F.pad(logits, self._others)) if self._shard.size > 1 else logits


class Norm:
    def __init__(self, load: Loader, spec: ModelSpec) -> None:
        self._weight, self._eps = load.read("weight", (spec.hidden_size,)), spec.norm_eps
        self._add_rms_norm = load.kernels.add_rms_norm

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The normalised sum, and the sum."""
        return self._add_rms_norm(x, residual, self._weight, self._eps)


class Attention:
    """In three stages, so that a last layer can stop early or drop the tokens nobody samples."""

    def __init__(self, load: Loader, spec: ModelSpec, rotations: Tensor, inputs: int) -> None:
        dim, bias = spec.head_dim, spec.attention_bias
        own = load.shard.heads(spec.heads, spec.kv_heads)
        query, kv = (range(heads.start * dim, heads.stop * dim) for heads in own)
        # The cache holds keys and values divided by their scales, and their readers make up for it.
        k_scale, v_scale = (_kv_scale(load, plane) for plane in "kv")
        self._qkv = ColumnLinear(
            load,
            inputs,
            Outputs("q_proj", spec.heads * dim, query, k_scale),
            Outputs("k_proj", spec.kv_heads * dim, kv, 1 / k_scale),
            Outputs("v_proj", spec.kv_heads * dim, kv, 1 / v_scale),
            bias=bias,
        )
        self.project = RowLinear(
            load / "o_proj", spec.heads * dim, query, spec.hidden_size, bias, v_scale
        )
        self._kernels, self._rotations = load.kernels, rotations

    def store(self, x: Tensor, tokens: Tokens, cache: Tensor) -> Tensor:
        """Writes the tokens' keys and values, and returns their queries."""
        qkv, rotations = self._qkv(x), self._rotations
        return self._kernels.rope_and_store(qkv, rotations, tokens.positions, tokens.slots, cache)

    def attend(self, queries: Tensor, tokens: Tokens, cache: Tensor, first_key: int = 0) -> Tensor:
        return self._kernels.paged_attention(queries, cache, tokens.attention, first_key)


class Mlp:
    def __init__(self, load: Loader, spec: ModelSpec) -> None:
        hidden, inner, bias = spec.hidden_size, spec.inner_size, spec.mlp_bias
        part = load.shard.part(inner)
        gate, up = Outputs("gate_proj", inner, part), Outputs("up_proj", inner, part)
        self._gate_up = ColumnLinear(load, hidden, gate, up, bias=bias)
        self._down = RowLinear(load / "down_proj", inner, part, hidden, bias)
        self._kernels = load.kernels

    def __call__(self, x: Tensor) -> Tensor:
        if self._gate_up.bias is None:
            return self._down(self._kernels.gated_linear(x, self._gate_up.weight))
        return self._down(self._kernels.silu_gate(self._gate_up(x)))


def _kv_scale(load: Loader, plane: str) -> float:
    """The checkpoint's, raised to a power of two: that folds into weights with no rounding, and
    costs a floating-point format no precision."""
    names = (
        f"{plane}_scale",
        f"{plane}_proj.{plane}_scale",
        f"{plane}_proj.output_scale",
        "kv_scale",
    )
    name = next(filter(load.has, names), None) if load.fp8_kv else None
    if name is None:
        return 1
    if not 0 < (scale := load.weights.largest(load.prefix + name)) < math.inf:
        raise SetupError(f"{load.prefix}{name} is {scale}, which is no scale")
    return 2.0 ** math.ceil(math.log2(scale))


def rotation_table(spec: ModelSpec, context: int, device: torch.device) -> Tensor:
    """`[context, head_dim]` in float32: cosines, then sines."""
    rope = spec.config.rope_parameters
    if (kind := rope.get("rope_type", "default")) == "default":
        exponents = torch.arange(0, spec.head_dim, 2).float() / spec.head_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](spec.config)
    angles = torch.outer(torch.arange(context).float(), frequencies).to(device)
    return torch.cat((angles.cos(), angles.sin()), dim=-1) * scale
