"""Linear layers under tensor parallelism, in any number format, with LoRA.

`adapters` is the step's, and None if no token has one. An adapter's term is added to the finished
product, so it works with quantised weights too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels.linear.affine import widened
from baton.kernels.linear.packed import Weight
from baton.kernels.linear.quantized import are_alike, stack
from baton.kernels.linear.w8a8 import W8A8, Input
from baton.models.layers.loader import Loader
from baton.models.lora.slots import Target


class Projection(NamedTuple):
    """The rows that this rank holds of one stored matrix."""

    name: str
    outputs: int  # of the whole matrix
    rows: Sequence[int]
    scale: float = 1  # folded into the weight and the bias


class ColumnLinear:
    """Several projections of one input, as one product. A rank computes its own outputs."""

    def __init__(self, load: Loader, inputs: int, *parts: Projection, bias: bool = False) -> None:
        def packed() -> list[Weight]:
            matrices = [(load / p.name).matrix(p.outputs, inputs, p.rows) * p.scale for p in parts]
            if load.quantization.mixes_types and load.weights.device.type == "cuda":
                matrices = list(widened(matrices))  # more launches would cost more than more bits
            # Projections that a checkpoint quantises in different ways stay separate products.
            if all(are_alike(matrices[0], other) for other in matrices[1:]):
                matrices = [stack(matrices)]
            return [load.products.pack_weight(matrix) for matrix in matrices]

        self._weight, *self._others = load.stored(parts[0].name, packed)
        biases = ((load / p.name).rows("bias", (p.outputs,), p.rows) * p.scale for p in parts)
        self._bias = torch.cat(list(biases)) if bias else None
        self._kernels = load.products
        # The type that the product quantises its input to. The norm before it may do that instead.
        self.input_type = None
        if isinstance(self._weight, W8A8) and not self._others:
            self.input_type = self._weight.codes.dtype
        if load.adapters:
            targets = [Target(load.prefix + p.name, p.rows, p.scale, p.scale) for p in parts]
            self._lora = load.adapters.add(range(inputs), targets, self._bias)

    @classmethod
    def whole(
        cls, load: Loader, name: str, inputs: int, outputs: int, bias: bool = False
    ) -> "ColumnLinear":
        """A projection that is too small to divide among ranks, or for --quantization to round."""
        return cls(load.unrounded, inputs, Projection(name, outputs, range(outputs)), bias=bias)

    @classmethod
    def replicated(
        cls, load: Loader, name: str, inputs: int, outputs: int, bias: bool = False
    ) -> "ColumnLinear":
        """Like `whole`, and no adapter changes it."""
        return cls.whole(replace(load, adapters=None), name, inputs, outputs, bias)

    def __call__(self, x: Input, adapters: Tensor | None = None) -> Tensor:
        linear = self._kernels.linear
        if self._others:
            y = torch.cat([linear(x, each, None) for each in (self._weight, *self._others)], dim=1)
            y = y if self._bias is None else y.add_(self._bias)
        else:
            y = linear(x, self._weight, self._bias)
        if adapters is None:
            return y
        assert isinstance(x, Tensor)
        return self._kernels.add_adapters(y, x, self._lora, adapters, False)

    def gated(self, x: Input, adapters: Tensor | None = None) -> Tensor:
        """`silu(first half) * second half` of the outputs, for a layer with no bias."""
        if adapters is not None:
            assert isinstance(x, Tensor)
            return self._kernels.add_adapters(self(x), x, self._lora, adapters, True)
        if self._others:
            return self._kernels.activate(self(x), "silu", True)
        return self._kernels.gated_linear(x, self._weight)


class RowLinear:
    """A row-parallel linear layer: a rank holds the columns `part`, and the results are summed."""

    def __init__(
        self, load: Loader, inputs: int, part: range, outputs: int, bias: bool, scale: float = 1
    ) -> None:
        def packed() -> list[Weight]:
            weight = load.matrix(outputs, inputs, range(outputs), part) * scale
            return [load.products.pack_weight(weight)]

        (self._weight,) = load.stored("weight", packed)
        self._bias = load.read("bias", (outputs,)) if bias and load.shard.rank == 0 else None
        self._kernels, self._shard = load.products, load.shard
        if load.adapters:
            name, adds_bias = load.prefix.removesuffix("."), load.shard.rank == 0
            target = Target(name, range(outputs), scale, adds_bias)
            self._lora = load.adapters.add(part, [target], self._bias)

    def __call__(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        return self._shard.all_reduce(self.partial(x, adapters))

    def partial(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        """This rank's term of the output."""
        y = self._kernels.linear(x, self._weight, self._bias)
        if adapters is not None:  # the term is linear in the inputs, so it joins the same sum
            y = self._kernels.add_adapters(y, x, self._lora, adapters, False)
        return y
