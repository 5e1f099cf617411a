"""A mixture of experts."""

from dataclasses import replace

from torch import Tensor

from baton.kernels.experts.moe import Experts
from baton.kernels.linear.packed import Weight
from baton.kernels.linear.quantized import Matrix, are_alike, stack
from baton.kernels.linear.w8a8 import Input
from baton.models.layers.linear import ColumnLinear
from baton.models.layers.loader import Loader
from baton.models.mlp.base import Mlp
from baton.models.mlp.dense import DenseMlp
from baton.models.traits import ExpertsSpec
from baton.proto.errors import SetupError


class ExpertsMlp(Mlp):
    """Every rank routes every token, and holds either a slice of each expert or some whole ones."""

    def __init__(self, load: Loader, spec: ExpertsSpec, hidden_size: int) -> None:
        self._experts = load_experts(load / "experts", spec, hidden_size)
        self._router = ColumnLinear.replicated(load, "gate", hidden_size, spec.num_experts)
        self._mix, self._shard = load.products.mix_experts, load.shard
        self._shared: tuple[DenseMlp, ColumnLinear] | None = None
        if shared := spec.shared:
            mlp = DenseMlp(replace(load / shared.name, adapters=None), shared, hidden_size)
            self._shared = mlp, ColumnLinear.replicated(load, f"{shared.name}_gate", hidden_size, 1)

    def __call__(self, x: Input, adapters: Tensor | None) -> Tensor:
        assert isinstance(x, Tensor)  # it has no `input_type`: the router reads it unrounded
        y = self._shard.all_reduce(self._mix(x, self._router(x), self._experts))
        if self._shared is None:
            return y
        mlp, gate = self._shared
        return y.addcmul_(mlp(x, None), gate(x).sigmoid_())


def load_experts(load: Loader, spec: ExpertsSpec, hidden_size: int) -> Experts:
    """This rank's part of the experts under `load`."""
    held, part = range(spec.num_experts), load.shard.part(spec.intermediate_size)
    if load.expert_parallel:
        if load.shard.size > len(held):
            raise SetupError(f"{load.shard.size} ranks are too many for {len(held)} experts")
        held, part = load.shard.part(spec.num_experts), range(spec.intermediate_size)
    read = _read_stacked if load.has("gate_up_proj") else _read_each
    weights = load.stored("", lambda: read(load, spec, hidden_size, held, part))
    return Experts(*weights, held.start, spec.top_k, spec.renormalize)


def _read_each(
    load: Loader, spec: ExpertsSpec, hidden: int, held: range, part: range
) -> tuple[Weight, Weight]:
    """The gate and up matrices of the experts `held`, and their down matrices."""
    inner, gates_and_ups, downs = spec.intermediate_size, [], []
    for expert in (load / str(number) for number in held):
        gate, up = ((expert / name).matrix(inner, hidden, part) for name in (spec.gate, spec.up))
        if not are_alike(gate, up):
            raise SetupError(f"{expert.prefix}{spec.gate} and {spec.up} are quantised differently")
        gates_and_ups.append(stack((gate, up)))
        downs.append((expert / spec.down).matrix(hidden, inner, range(hidden), part))
    return _packed(load, gates_and_ups), _packed(load, downs)


def _read_stacked(
    load: Loader, spec: ExpertsSpec, hidden: int, held: range, part: range
) -> tuple[Weight, Weight]:
    """Like `_read_each`, for a checkpoint that stacks all experts in two tensors."""
    count, inner, own = spec.num_experts, spec.intermediate_size, slice(part.start, part.stop)
    gates_and_ups, downs = [], []
    for number in held:
        one = range(number, number + 1)
        gate_up = load.read("gate_up_proj", (count, 2 * inner, hidden), one)
        gates_and_ups.append(load.rounded(gate_up.view(2, inner, hidden)[:, own].flatten(0, 1)))
        downs.append(load.rounded(load.read("down_proj", (count, hidden, inner), one)[0], own))
    return _packed(load, gates_and_ups), _packed(load, downs)


def _packed(load: Loader, matrices: list[Matrix]) -> Weight:
    if len({None if isinstance(each, Tensor) else each.codes.dtype for each in matrices}) > 1:
        raise SetupError(f"{load.prefix[:-1]} are not all quantised to the same type")
    return load.products.pack_experts(matrices)
