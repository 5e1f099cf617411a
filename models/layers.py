"""The parts of a decoder. Each says, as it loads a parameter, which slice of it this rank holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.backend import Kernels
from baton.kernels.packed import Weight
from baton.kernels.quantized import Matrix, are_alike, dense, stack
from baton.kernels.w8a8 import W8A8, Input
from baton.models.lora import AdapterStore
from baton.models.parallel import Shard
from baton.models.quantization.config import Quantization
from baton.models.quantization.layouts import read_quantized
from baton.models.quantization.rounding import round_to
from baton.models.shelf import Kept, Shelf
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
    quantization: Quantization = field(default_factory=Quantization)
    shelf: Shelf = field(default_factory=Shelf)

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

    def matrix(
        self, outputs: int, inputs: int, rows: Sequence[int], columns: range | None = None
    ) -> Matrix:
        """Of this module's weight: any rows, or else all rows and some columns."""
        shape, scheme = (outputs, inputs), self.quantization.at_load
        cut = slice(columns.start, columns.stop) if columns else slice(None)
        if stored := read_quantized(self.weights, self.quantization, self.prefix, *shape):
            return stored.part(torch.tensor(rows), cut)
        if scheme:
            return round_to(scheme, self.rows("weight", shape, rows)).part(slice(None), cut)
        if columns:
            return self.read("weight", shape, columns, dim=1)
        return self.rows("weight", shape, rows)

    def shelved(self, name: str, make: Callable[[], Kept]) -> Kept:
        """Every matrix is made through this, so that workers on one card can share it."""
        return self.shelf.take(self.prefix + name, make)

    @property
    def unrounded(self) -> "Loader":
        """For what is not to be quantised as it loads."""
        return replace(self, quantization=replace(self.quantization, at_load=None))


class Outputs(NamedTuple):
    """Some of the outputs of one stored projection."""

    name: str
    total: int
    part: Sequence[int]
    scale: float = 1


class ColumnLinear:
    """Several projections of one input, stacked. A rank computes its own outputs."""

    def __init__(self, load: Loader, inputs: int, *outputs: Outputs, bias: bool = False) -> None:
        def packed() -> list[Weight]:
            matrices = [(load / o.name).matrix(o.total, inputs, o.part) * o.scale for o in outputs]
            # Projections that a checkpoint quantises in different ways stay separate products.
            if all(are_alike(matrices[0], other) for other in matrices[1:]):
                matrices = [stack(matrices)]
            return [load.kernels.pack_weight(matrix) for matrix in matrices]

        self._weights = load.shelved(outputs[0].name, packed)
        biases = (load.rows(f"{o.name}.bias", (o.total,), o.part) * o.scale for o in outputs)
        self.bias = torch.cat(list(biases)) if bias else None
        self._kernels = load.kernels
        first, *others = self._weights
        # The type that it quantises its input to, which the kernel that makes the input may do.
        self.input_type = first.codes.dtype if isinstance(first, W8A8) and not others else None

    @classmethod
    def whole(
        cls, load: Loader, name: str, inputs: int, outputs: int, bias: bool = False
    ) -> "ColumnLinear":
        """Every rank computes all outputs. Routers and heads are such, and are not rounded."""
        return cls(load.unrounded, inputs, Outputs(name, outputs, range(outputs)), bias=bias)

    def __call__(self, x: Input) -> Tensor:
        if len(self._weights) == 1:
            return self._kernels.linear(x, self._weights[0], self.bias)
        y = torch.cat([self._kernels.linear(x, weight, None) for weight in self._weights], dim=1)
        return y if self.bias is None else y.add_(self.bias)

    def gated(self, x: Input) -> Tensor:
        """`silu(first half) * second half` of the outputs, where there is no bias."""
        if len(self._weights) == 1:
            return self._kernels.gated_linear(x, self._weights[0])
        return self._kernels.activate(self(x), "silu", True)


class RowLinear:
    """A rank holds `part` of the inputs, and the ranks' results are added up."""

    def __init__(
        self, load: Loader, inputs: int, part: range, outputs: int, bias: bool, scale: float = 1
    ) -> None:
        def packed() -> list[Weight]:
            weight = load.matrix(outputs, inputs, range(outputs), part) * scale
            return [load.kernels.pack_weight(weight)]

        (self._weight,) = load.shelved("weight", packed)
        self._bias = load.read("bias", (outputs,)) if bias and load.shard.rank == 0 else None
        self._linear, self._shard = load.kernels.linear, load.shard

    def __call__(self, x: Tensor) -> Tensor:
        return self._shard.sum(self.partial(x))

    def partial(self, x: Tensor) -> Tensor:
        """This rank's term of the sum."""
        return self._linear(x, self._weight, self._bias)


def token_table(load: Loader, vocab_size: int, hidden_size: int) -> Tensor:
    return dense(load.unrounded.matrix(vocab_size, hidden_size, load.shard.part(vocab_size)))


class Embedding:
    """A rank holds a range of the vocabulary."""

    def __init__(self, load: Loader, vocab_size: int, hidden_size: int) -> None:
        self._shard, self._part = load.shard, load.shard.part(vocab_size)
        (self.weight,) = load.shelved("table", lambda: [token_table(load, vocab_size, hidden_size)])

    def __call__(self, ids: Tensor) -> Tensor:
        if self._shard.size == 1:
            return F.embedding(ids, self.weight)
        own = (ids - self._part.start).clamp(0, len(self._part) - 1)
        mine = own == ids - self._part.start
        return self._shard.sum(F.embedding(own, self.weight) * mine[:, None])


class Unembedding:
    """Logits over the whole vocabulary on every rank, so that all ranks sample alike."""

    def __init__(self, load: Loader, table: Callable[[], Tensor], vocab_size: int) -> None:
        (self._weight,) = load.shelved("head", lambda: [load.kernels.pack_weight(table())])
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
        self._kernels = load.kernels

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The normalised sum, and the sum."""
        return self._kernels.add_norm(x, residual, self._weight, self._bias, self._eps)

    def for_product(
        self, x: Tensor, residual: Tensor | None, input_type: torch.dtype | None
    ) -> tuple[Input, Tensor]:
        """Like a call, but quantises the normalised sum if the next product has an `input_type`."""
        if input_type is None:
            return self(x, residual)
        norm = (self._weight, self._bias, self._eps)
        return self._kernels.add_norm_quantize(x, residual, *norm, input_type)


def norm_gain(load: Loader, spec: ModelSpec, size: int) -> Tensor:
    weight = load.read("weight", (size,))
    # In 16 bits, adding one would round away most of a small weight.
    return weight.float() + 1 if spec.norm == "rms_plus_one" else weight
