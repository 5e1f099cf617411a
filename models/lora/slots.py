"""The slots that hold adapters on a device. A rank keeps the slices that match its weights."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels.linear.lora import Stack
from baton.models.lora.experts import DOWN, UP
from baton.models.lora.factors import layer_module, read_factors
from baton.models.spec import ModelSpec
from baton.models.traits import DecoderSpec, ExpertsSpec
from baton.proto.adapters import Factors, Install
from baton.proto.errors import SetupError
from baton.proto.sampling import Adapter

_MIN_RANK = 16  # of a product in Triton


class Target(NamedTuple):
    """The rows that this rank holds of a projection that adapters may change."""

    module: str
    rows: Sequence[int]
    scale: float  # that was folded into the weight
    bias_scale: float  # likewise into the bias; 0 if another rank adds the bias


class _Destination(NamedTuple):
    """Where a target's factors go in every slot, and which part of them."""

    a: Tensor  # views of a stack
    b: Tensor
    bias: Tensor
    own_bias: Tensor | None  # the model's, as this rank adds it
    columns: slice
    rows: slice | Tensor
    target: Target


class _ExpertsDestination(NamedTuple):
    a: Tensor  # [slots, held experts, rank, inputs]
    b: Tensor  # [slots, held experts, outputs, rank]
    num_experts: int  # held or not
    held: slice
    columns: slice
    rows: slice | Tensor


class AdapterSlots:
    def __init__(
        self,
        spec: ModelSpec,
        slots: int,
        max_rank: int,
        device: torch.device,
        dtype: torch.dtype,
        with_experts: bool,
    ) -> None:
        if not isinstance(spec, DecoderSpec):
            raise SetupError(f"--enable-lora is not supported for {spec.config.model_type}")
        self.slots, self._spec, self._device, self._dtype = slots, spec, device, dtype
        self._max_rank, self._with_experts = max_rank, with_experts
        self._rank = max(1 << (max_rank - 1).bit_length(), _MIN_RANK)
        self._stacks: list[Stack] = []
        self._destinations: dict[tuple[int, str], list[_Destination]] = {}  # by layer and module
        self._expert_destinations: dict[tuple[int, str], _ExpertsDestination] = {}

    def add(self, columns: range, targets: Sequence[Target], own_bias: Tensor | None) -> Stack:
        """Makes room in every slot for projections that are computed as one product."""
        widths = tuple(len(target.rows) for target in targets)
        zeros = partial(torch.zeros, self.slots, device=self._device, dtype=self._dtype)
        a, b = zeros(len(targets) * self._rank, len(columns)), zeros(sum(widths), self._rank)
        bias = zeros(sum(widths))
        views = zip(
            a.chunk(len(targets), dim=1),
            b.split_with_sizes(widths, dim=1),
            bias.split_with_sizes(widths, dim=1),
            [None] * len(targets) if own_bias is None else own_bias.split_with_sizes(widths),
            strict=True,
        )
        for target, view in zip(targets, views, strict=True):
            held = slice(columns.start, columns.stop), _index(target.rows)
            found = self._destinations.setdefault(layer_module(self._spec, target.module), [])
            found.append(_Destination(*view, *held, target))
        self._stacks.append(Stack(a, b, bias, widths))
        return self._stacks[-1]

    def add_experts(
        self, prefix: str, spec: ExpertsSpec, width: int, held: range, part: range
    ) -> tuple[Stack, Stack] | None:
        """Makes room for the experts `held`, of whose intermediate values this rank has `part`."""
        if not self._with_experts:
            return None
        layer, inner = layer_module(self._spec, prefix)[0], spec.intermediate_size
        zeros = partial(torch.zeros, self.slots, len(held), device=self._device, dtype=self._dtype)

        def stack(module: str, rank: int, columns: range, rows: Sequence[int]) -> Stack:
            a, b, bias = zeros(rank, len(columns)), zeros(len(rows), rank), zeros(len(rows))
            self._stacks.append(Stack(a, b, bias, (len(rows),)))
            own = slice(held.start, held.stop), slice(columns.start, columns.stop), _index(rows)
            to = _ExpertsDestination(a, b, spec.num_experts, *own)
            self._expert_destinations[layer, module] = to
            return Stack(a.flatten(0, 1), b.flatten(0, 1), bias.flatten(0, 1), (len(rows),))

        ups = [half * inner + row for half in range(spec.up_matrices) for row in part]
        return (
            stack(UP, spec.up_matrices * self._rank, range(width), ups),
            stack(DOWN, self._rank, part, range(width)),
        )

    def read(self, adapter: Adapter) -> list[Factors]:
        """Reads an adapter into host memory, on any thread. Raises SetupError if it doesn't fit."""
        return read_factors(adapter, self._spec, self._max_rank, self._dtype, self._with_experts)

    def install(self, installs: Iterable[Install]) -> None:
        """Copies adapters into their slots, behind the steps that have been launched."""
        for install in installs:
            self._fill(install.slot - 1, install.factors)

    def _fill(self, slot: int, adapter: list[Factors]) -> None:
        torch._foreach_zero_(
            [t[slot] for each in self._stacks for t in (each.a, each.b, each.bias)]
        )
        for factors in adapter:
            # A pipeline stage has no destination for the layers of other stages.
            for to in self._destinations.get((factors.layer, factors.module), ()):
                self._copy(factors, to, slot)
            if experts := self._expert_destinations.get((factors.layer, factors.module)):
                self._copy_experts(factors, experts, slot)

    def _copy_experts(self, factors: Factors, to: _ExpertsDestination, slot: int) -> None:
        rank = factors.rank
        a = torch.frombuffer(factors.a, dtype=self._dtype).view(to.num_experts, rank, -1)[to.held]
        b = torch.frombuffer(factors.b, dtype=self._dtype).view(to.num_experts, -1, rank)[to.held]
        to.a[slot, :, :rank].copy_(a[..., to.columns], non_blocking=True)
        to.b[slot, ..., :rank].copy_(b[:, to.rows], non_blocking=True)

    def _copy(self, factors: Factors, to: _Destination, slot: int) -> None:
        if rank := factors.rank:
            a = torch.frombuffer(factors.a, dtype=self._dtype).view(rank, -1)
            b = torch.frombuffer(factors.b, dtype=self._dtype).view(-1, rank)[to.rows]
            b = b if to.target.scale == 1 else b * to.target.scale
            to.a[slot, :rank].copy_(a[:, to.columns], non_blocking=True)
            to.b[slot, :, :rank].copy_(b, non_blocking=True)
        if factors.bias:
            bias = torch.frombuffer(factors.bias, dtype=self._dtype)[to.rows]
            to.bias[slot].copy_(bias * to.target.bias_scale, non_blocking=True)
            if factors.replaces_bias and to.own_bias is not None:
                to.bias[slot] -= to.own_bias


def _index(rows: Sequence[int]) -> slice | Tensor:
    start, stop = rows[0], rows[0] + len(rows)
    return slice(start, stop) if list(rows) == list(range(start, stop)) else torch.tensor(rows)
