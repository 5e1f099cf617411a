"""An MLP in a mixer's place, for a layer that has nothing else."""

import pkgutil

from torch import Tensor

from baton.kernels.linear.w8a8 import Input
from baton.models.families.nemotron_h import MlpOnlySpec
from baton.models.layers.loader import Loader
from baton.models.layers.positions import RotaryTables
from baton.models.mixers.base import Mixer
from baton.models.mlp.base import Mlp
from baton.models.parallel import Shard
from baton.models.step import Step


class MlpOnly(Mixer[MlpOnlySpec]):
    def __init__(
        self, load: Loader, spec: MlpOnlySpec, hidden_size: int, layer: int, rotary: RotaryTables
    ) -> None:
        build = pkgutil.resolve_name(spec.mlp.implementation)
        self._mlp: Mlp = build(load / spec.mlp.name, spec.mlp, hidden_size)

    @staticmethod
    def state_spec(spec: MlpOnlySpec, shard: Shard) -> None:
        return None

    def __call__(self, x: Input, step: Step, keep: Tensor | None) -> Tensor:
        assert isinstance(x, Tensor)  # it has no `input_type`
        if keep is not None and not len(x := x.index_select(0, keep)):
            return x
        return self._mlp(x, step.adapters)
