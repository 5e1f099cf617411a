"""Reads a rank's part of a layer's experts, however a checkpoint lays them out."""

from dataclasses import replace

import torch
from torch import Tensor

from baton.kernels.experts.moe import Experts
from baton.kernels.experts.routing import Router
from baton.kernels.linear.affine import widened
from baton.kernels.linear.packed import ExpertsWeight
from baton.kernels.linear.quantized import Matrix, are_alike, stack
from baton.models.layers.loader import Loader
from baton.models.loading.sources import StackedExpert
from baton.models.quantization.stored import StoredLinear
from baton.models.traits import ExpertsSpec
from baton.proto.errors import SetupError


def load_experts(load: Loader, spec: ExpertsSpec, hidden_size: int, router: Router) -> Experts:
    """This rank's part of the experts under `load`."""
    held, part = _own_part(load, spec)
    if spec.maybe_transposed:
        spec = replace(spec, transposed=_is_transposed(load, spec, hidden_size))
    if scheme := load.quantization.experts_at_load:
        load = replace(load, quantization=replace(load.quantization, at_load=scheme))

    def read() -> tuple[ExpertsWeight, ExpertsWeight]:
        read_one = _read_stacked if _is_stacked(load, spec) else _read_modules
        ups, downs = zip(*(read_one(load, spec, hidden_size, n, part) for n in held), strict=True)
        return _packed(load, ups), _packed(load, downs)

    gate_up, down = load.stored("", read)
    experts = Experts(gate_up, down, held.start, router, spec.activation, spec.swiglu_limit)
    if spec.bias:
        gate_up_bias, down_bias = _read_biases(load, spec, hidden_size, held, part)
        experts = experts._replace(gate_up_bias=gate_up_bias, down_bias=down_bias)
    if load.adapters:
        lora = load.adapters.add_experts(load.prefix, spec, hidden_size, held, part)
        experts = experts._replace(lora=lora)
    return experts._replace(scales_inputs=spec.scales_inputs)


def _own_part(load: Loader, spec: ExpertsSpec) -> tuple[range, range]:
    """The experts that this rank holds, and its part of their intermediate values."""
    shard, count, inner = load.shard, spec.num_experts, spec.intermediate_size
    if load.exchange:
        return load.exchange.add_layer(count), range(inner)
    if load.expert_parallel:
        if shard.size > count:
            raise SetupError(f"{shard.size} ranks are too many for {count} experts")
        return shard.part(count), range(inner)
    unit = load.quantization.slice_unit
    if inner % unit or shard.size > inner // unit:
        raise SetupError(f"experts of size {inner} have no {shard.size} slices in steps of {unit}")
    units = shard.part(inner // unit)
    return range(count), range(units.start * unit, units.stop * unit)


def _read_modules(
    load: Loader, spec: ExpertsSpec, hidden: int, number: int, part: range
) -> tuple[Matrix, Matrix]:
    """The gate and up matrix of an expert that has modules of its own, and its down matrix."""
    expert, inner = load / str(number), spec.intermediate_size
    ups = [(expert / name).matrix(inner, hidden, part) for name in (spec.gate, spec.up) if name]
    if load.quantization.mixes_types:
        ups = list(widened(ups))
    if not are_alike(ups[0], ups[-1]):
        raise SetupError(f"{expert.prefix}{spec.gate} and {spec.up} are quantised differently")
    return stack(ups), (expert / spec.down).matrix(hidden, inner, range(hidden), part)


def _read_stacked(
    load: Loader, spec: ExpertsSpec, hidden: int, number: int, part: range
) -> tuple[Matrix, Matrix]:
    """Like `_read_modules`, for a checkpoint that stacks all experts in two tensors."""
    inner = spec.intermediate_size
    up, down = (_one_of(load, spec, name, number) for name in spec.stacked)
    gate_up = up.matrix(spec.up_matrices * inner, hidden, spec.stacked_rows(part))
    return gate_up, down.matrix(hidden, inner, range(hidden), part)


def _one_of(load: Loader, spec: ExpertsSpec, name: str, number: int) -> Loader:
    """A loader to which one expert of the stacked tensor `name` is an ordinary linear module."""
    weights = StackedExpert(load.weights, load.prefix + name, number, spec.num_experts)
    module = replace(load / name, weights=weights, transposed=spec.transposed)
    # Makers differ in whether they transpose such a matrix's codes and scales too. MXFP4 never is.
    marker = StoredLinear(weights, module.prefix, 0, 0).marker()
    if spec.transposed and marker not in (None, "weight_blocks"):
        raise SetupError(f"{load.prefix}{name} is quantised and transposed, which is not supported")
    return module


def _is_stacked(load: Loader, spec: ExpertsSpec) -> bool:
    return load.has(spec.stacked[1]) or load.has(f"{spec.stacked[1]}_blocks")


def _is_transposed(load: Loader, spec: ExpertsSpec, hidden: int) -> bool:
    """True if the stacked tensors are `[experts, inputs, outputs]`. Only one can be square."""
    count, inner = spec.num_experts, spec.intermediate_size
    shapes = [load.weights.shape(load.prefix + name) for name in spec.stacked]
    return shapes == [(count, hidden, 2 * inner), (count, inner, hidden)]


def _read_biases(
    load: Loader, spec: ExpertsSpec, hidden: int, held: range, part: range
) -> tuple[Tensor, Tensor]:
    widths = spec.up_matrices * spec.intermediate_size, hidden
    gate_up, down = (
        load.read(f"{name}_bias", (spec.num_experts, width), held)
        for name, width in zip(spec.stacked, widths, strict=True)
    )
    # Of the ranks that hold slices of one expert, only the first adds the bias of its outputs.
    gate_up = gate_up[:, spec.stacked_rows(part)].contiguous()
    return gate_up, down if part.start == 0 else torch.zeros_like(down)


def _packed(load: Loader, matrices: tuple[Matrix, ...]) -> ExpertsWeight:
    if len({None if isinstance(m, Tensor) else (m.codes.dtype, m.table) for m in matrices}) > 1:
        raise SetupError(f"{load.prefix[:-1]} are not all quantised to the same type")
    return load.products.pack_experts(matrices)
