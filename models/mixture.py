"""A mixture of experts in place of a layer's MLP."""

import torch
from torch import Tensor

from baton.kernels.experts import Experts
from baton.models.families import Mixture
from baton.models.layers import ColumnLinear, Loader
from baton.models.spec import ModelSpec
from baton.proto.errors import SetupError


class MixtureMlp:
    """Every rank routes every token, and holds either a slice of each expert or some whole ones."""

    def __init__(self, load: Loader, spec: ModelSpec, mixture: Mixture) -> None:
        hidden, inner, names = spec.hidden_size, mixture.inner_size, spec.names
        held, part = range(mixture.experts), load.shard.part(inner)
        if load.whole_experts:
            if load.shard.size > len(held):
                raise SetupError(f"{load.shard.size} ranks are too many for {len(held)} experts")
            held, part = load.shard.part(mixture.experts), range(inner)

        device, dtype = load.weights.device, load.weights.dtype
        gate_up = torch.empty(len(held), 2, len(part), hidden, device=device, dtype=dtype)
        down = gate_up.new_empty(len(held), hidden, len(part))
        for place, number in enumerate(held):
            expert = load / f"experts.{number}"
            for half, name in enumerate((names.gate, names.up)):
                gate_up[place, half] = expert.read(f"{name}.weight", (inner, hidden), part)
            down[place] = expert.read(f"{names.down}.weight", (hidden, inner), part, dim=1)
        routing = (held.start, mixture.chosen, mixture.normalized)
        self._experts = Experts(gate_up.flatten(1, 2), down, *routing)
        self._router = ColumnLinear.whole(load, "gate", hidden, mixture.experts)
        self._mix, self._shard = load.kernels.mix_experts, load.shard

    def __call__(self, x: Tensor) -> Tensor:
        return self._shard.sum(self._mix(x, self._router(x), self._experts))
