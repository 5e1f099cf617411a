"""A dense MLP, with a gate or without."""

from torch import Tensor

from baton.kernels.linear.w8a8 import Input
from baton.models.layers.linear import ColumnLinear, Projection, RowLinear
from baton.models.layers.loader import Loader
from baton.models.mlp.base import Mlp
from baton.models.traits import DenseMlpSpec


class DenseMlp(Mlp):
    def __init__(self, load: Loader, spec: DenseMlpSpec, hidden_size: int) -> None:
        inner = spec.intermediate_size
        part = load.shard.part(inner)
        ups = [Projection(name, inner, part) for name in (spec.gate, spec.up) if name]
        if spec.gate == spec.up:
            halves = (part, range(inner + part.start, inner + part.stop))
            ups = [Projection(spec.up, 2 * inner, half) for half in halves]
        self._up = ColumnLinear(load, hidden_size, *ups, bias=spec.bias)
        self._down = RowLinear(load / spec.down, inner, part, hidden_size, spec.bias)
        self.input_type = self._up.input_type
        self._activate = load.kernels.activate
        self._activation = (spec.activation, bool(spec.gate))
        self._shard = load.shard
        self._is_fused = not spec.bias and self._activation == ("silu", True)

    def __call__(self, x: Input, adapters: Tensor | None) -> Tensor:
        return self._shard.all_reduce(self.partial(x, adapters))

    def partial(self, x: Input, adapters: Tensor | None) -> Tensor:
        """This rank's term of the output."""
        if self._is_fused:
            inner = self._up.gated(x, adapters)
        else:
            inner = self._activate(self._up(x, adapters), *self._activation)
        return self._down.partial(inner, adapters)
