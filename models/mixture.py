"""A mixture of experts in place of a layer's MLP."""

from torch import Tensor

from baton.kernels.experts import Experts
from baton.kernels.packed import Weight
from baton.kernels.quantized import Matrix, are_alike, stack
from baton.kernels.w8a8 import Input
from baton.models.families import Mixture
from baton.models.layers import ColumnLinear, Loader
from baton.models.spec import ModelSpec
from baton.proto.errors import SetupError


class MixtureMlp:
    """Every rank routes every token, and holds either a slice of each expert or some whole ones."""

    def __init__(self, load: Loader, spec: ModelSpec, mixture: Mixture) -> None:
        hidden, inner = spec.hidden_size, mixture.inner_size
        held, part = range(mixture.experts), load.shard.part(inner)
        if load.whole_experts:
            if load.shard.size > len(held):
                raise SetupError(f"{load.shard.size} ranks are too many for {len(held)} experts")
            held, part = load.shard.part(mixture.experts), range(inner)

        weights = load.shelved("experts", lambda: _read_experts(load, spec, inner, held, part))
        self._experts = Experts(*weights, held.start, mixture.chosen, mixture.normalized)
        self._router = ColumnLinear.whole(load, "gate", hidden, mixture.experts)
        self._mix, self._shard = load.kernels.mix_experts, load.shard

    def input_type(self, adapters: Tensor | None) -> None:
        """None: the router reads the input unrounded."""

    def __call__(self, x: Input, adapters: Tensor | None) -> Tensor:
        """No adapter may change the experts."""
        assert isinstance(x, Tensor)
        return self._shard.sum(self._mix(x, self._router(x), self._experts))


def _read_experts(
    load: Loader, spec: ModelSpec, inner: int, held: range, part: range
) -> tuple[Weight, Weight]:
    hidden, names = spec.hidden_size, spec.names
    gates_and_ups, downs = [], []
    for expert in (load / f"experts.{number}" for number in held):
        gate, up = ((expert / name).matrix(inner, hidden, part) for name in (names.gate, names.up))
        if not are_alike(gate, up):
            raise SetupError(
                f"{expert.prefix}{names.gate} and {names.up} are quantised differently"
            )
        gates_and_ups.append(stack((gate, up)))
        downs.append((expert / names.down).matrix(hidden, inner, range(hidden), part))
    return _packed(load, gates_and_ups), _packed(load, downs)


def _packed(load: Loader, matrices: list[Matrix]) -> Weight:
    if len({None if isinstance(each, Tensor) else each.codes.dtype for each in matrices}) > 1:
        raise SetupError(f"{load.prefix}experts are not all quantised to the same type")
    return load.kernels.pack_experts(matrices)
