"""Projections that adapters may change. `tiles` is None in a batch that has no adapter.

The adapter's term is added to the finished product, so the weights may be stored in any form.
"""

import torch
from torch import Tensor

from baton.kernels.w8a8 import Input
from baton.models.layers import ColumnLinear, Loader, Outputs, RowLinear
from baton.models.lora import Part


class AdaptedColumns:
    def __init__(self, load: Loader, inputs: int, *outputs: Outputs, bias: bool) -> None:
        self._base = ColumnLinear(load, inputs, *outputs, bias=bias)
        self._add = load.kernels.add_adapters
        if load.adapters:
            parts = [Part(load.prefix + each.name, each.part, each.scale) for each in outputs]
            self._stack = load.adapters.add(range(inputs), parts)

    def input_type(self, tiles: Tensor | None) -> torch.dtype | None:
        """What the input may be quantised to beforehand. Adapters read it unrounded."""
        return self._base.input_type if tiles is None else None

    def __call__(self, x: Input, tiles: Tensor | None) -> Tensor:
        if tiles is None:
            return self._base(x)
        assert isinstance(x, Tensor)
        return self._add(self._base(x), x, self._stack, tiles, False)

    def gated(self, x: Input, tiles: Tensor | None) -> Tensor:
        if tiles is None:
            return self._base.gated(x)
        assert isinstance(x, Tensor)
        return self._add(self._base(x), x, self._stack, tiles, True)


class AdaptedRows:
    """The term is linear in the inputs, so each rank's share of it joins the sum over ranks."""

    def __init__(
        self, load: Loader, inputs: int, part: range, outputs: int, bias: bool, scale: float = 1
    ) -> None:
        self._base = RowLinear(load, inputs, part, outputs, bias, scale)
        self._add, self._shard = load.kernels.add_adapters, load.shard
        if load.adapters:
            whole = Part(load.prefix.removesuffix("."), range(outputs), scale)
            self._stack = load.adapters.add(part, [whole])

    def __call__(self, x: Tensor, tiles: Tensor | None) -> Tensor:
        if tiles is None:
            return self._base(x)
        return self._shard.sum(self._add(self._base.partial(x), x, self._stack, tiles, False))
