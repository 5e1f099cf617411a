"""The parts of a decoder. Each says, as it loads a parameter, which slice of it this rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.attention_plan import AttentionBatch
from baton.kernels.backend import Kernels
from baton.models.lora import AdapterStore
from baton.models.parallel import Shard
from baton.models.spec import ModelSpec
from baton.models.weights import Weights


@dataclass(frozen=True)
class Loader:
    """What a layer needs to build itself. `loader / "name"` goes down into a module."""

    weights: Weights
    kernels: Kernels
    shard: Shard
    fp8_kv: bool = False
    whole_experts: bool = False
    prefix: str = ""
    transposed: bool = False  # whether matrices are stored as [inputs, outputs]
    adapters: AdapterStore | None = None

    def __truediv__(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.") if name else self

    def has(self, name: str) -> bool:
        return self.weights.has(self.prefix + name)

    def find(self, modules: Sequence[str], holding: str) -> "Loader":
        """The first of the modules that holds that parameter, or else the first."""
        return self / next((name for name in modules if (self / name).has(holding)), modules[0])

    def read(
        self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0
    ) -> Tensor:
        if self.transposed and len(shape) == 2:
            return self.weights.read(self.prefix + name, shape[::-1], part, 1 - dim).T.contiguous()
        return self.weights.read(self.prefix + name, shape, part, dim)

    def rows(self, name: str, shape: tuple[int, ...], rows: Sequence[int]) -> Tensor:
        """Any rows, in any order."""
        span = range(min(rows), max(rows) + 1)
        tensor = self.read(name, shape, span)
        return tensor if list(rows) == list(span) else tensor[torch.tensor(rows) - span.start]


class Tokens(NamedTuple):
    """The tokens of one forward pass."""

    ids: Tensor
    positions: Tensor
    slots: Tensor
    attention: AttentionBatch
    adapters: Tensor | None = None  # as `plan_tiles` makes them; None if no token has one


class Outputs(NamedTuple):
    """Some of the outputs of one stored projection."""

    name: str
    total: int
    part: Sequence[int]
    scale: float = 1


class ColumnLinear:
    """Several projections of one input, stacked. A rank computes its own outputs."""

    def __init__(self, load: Loader, inputs: int, *outputs: Outputs, bias: bool = False) -> None:
        def stacked(kind: str, *shape: int) -> Tensor:
            parts = [
                load.rows(f"{o.name}.{kind}", (o.total, *shape), o.part).mul_(o.scale)
                for o in outputs
            ]
            return torch.cat(parts)

        self._weight = load.kernels.pack_weight(stacked("weight", inputs))
        self.bias = stacked("bias") if bias else None
        self._kernels = load.kernels

    @classmethod
    def whole(
        cls, load: Loader, name: str, inputs: int, outputs: int, bias: bool = False
    ) -> "ColumnLinear":
        """Every rank computes all outputs."""
        return cls(load, inputs, Outputs(name, outputs, range(outputs)), bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self._weight, self.bias)

    def gated(self, x: Tensor) -> Tensor:
        """`silu(first half) * second half` of the outputs, where there is no bias."""
        return self._kernels.gated_linear(x, self._weight)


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
        return self._shard.sum(self.partial(x))

    def partial(self, x: Tensor) -> Tensor:
        """This rank's term of the sum."""
        return self._linear(x, self._weight, self._bias)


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
        self._weight, self._eps = norm_gain(load, spec, spec.hidden_size), spec.norm_eps
        self._bias = load.read("bias", (spec.hidden_size,)) if spec.norm == "layer" else None
        self._add_norm = load.kernels.add_norm

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The normalised sum, and the sum."""
        return self._add_norm(x, residual, self._weight, self._bias, self._eps)


def norm_gain(load: Loader, spec: ModelSpec, size: int) -> Tensor:
    weight = load.read("weight", (size,))
    # In 16 bits, adding one would round away most of a small weight.
    return weight.float() + 1 if spec.norm == "rms_plus_one" else weight
