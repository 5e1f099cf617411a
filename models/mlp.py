"""A layer's dense MLP."""

from torch import Tensor

from baton.kernels.w8a8 import Input
from baton.models.layers import Loader, Outputs
from baton.models.lora_linear import AdaptedColumns, AdaptedRows
from baton.models.spec import ModelSpec


class Mlp:
    def __init__(self, load: Loader, spec: ModelSpec) -> None:
        hidden, inner, bias, names = spec.hidden_size, spec.inner_size, spec.mlp_bias, spec.names
        part = load.shard.part(inner)
        outputs = [Outputs(name, inner, part) for name in (names.gate, names.up) if name]
        if names.gate == names.up:
            halves = (part, range(inner + part.start, inner + part.stop))
            outputs = [Outputs(names.up, 2 * inner, half) for half in halves]
        self._up = AdaptedColumns(load, hidden, *outputs, bias=bias)
        self._down = AdaptedRows(load / names.down, inner, part, hidden, bias)
        self.input_type = self._up.input_type
        self._activate = load.kernels.activate
        self._activation = (spec.activation, bool(names.gate))
        self._is_fused = not bias and self._activation == ("silu", True)

    def __call__(self, x: Input, adapters: Tensor | None) -> Tensor:
        if self._is_fused:
            return self._down(self._up.gated(x, adapters), adapters)
        return self._down(self._activate(self._up(x, adapters), *self._activation), adapters)
