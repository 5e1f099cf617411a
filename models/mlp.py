"""A layer's dense MLP."""

from torch import Tensor

from baton.models.layers import ColumnLinear, Loader, Outputs, RowLinear
from baton.models.spec import ModelSpec


class Mlp:
    def __init__(self, load: Loader, spec: ModelSpec) -> None:
        hidden, inner, bias, names = spec.hidden_size, spec.inner_size, spec.mlp_bias, spec.names
        part = load.shard.part(inner)
        outputs = [Outputs(name, inner, part) for name in (names.gate, names.up) if name]
        if names.gate == names.up:
            halves = (part, range(inner + part.start, inner + part.stop))
            outputs = [Outputs(names.up, 2 * inner, half) for half in halves]
        self._up = ColumnLinear(load, hidden, *outputs, bias=bias)
        self._down = RowLinear(load / names.down, inner, part, hidden, bias)
        self._activate, self._activation = (
            load.kernels.activate,
            (spec.activation, bool(names.gate)),
        )

    def __call__(self, x: Tensor) -> Tensor:
        if self._up.bias is None and self._activation == ("silu", True):
            return self._down(self._up.gated(x))
        return self._down(self._activate(self._up(x), *self._activation))
