"""The slots that hold adapters on a device. A rank keeps the slices that match its weights."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels.lora import Stack
from baton.models.adapter_weights import layer_module, read_factors
from baton.models.spec import ModelSpec
from baton.proto.adapters import Factors, Install
from baton.proto.sampling import Adapter

_LEAST_RANK = 16  # of a product in Triton


class Part(NamedTuple):
    """What a rank holds of one stored projection."""

    module: str
    outputs: Sequence[int]
    scale: float  # that was folded into the weight


class _Place(NamedTuple):
    a: Tensor  # views of a stack
    b: Tensor
    inputs: slice
    outputs: slice | Tensor
    scale: float


class AdapterStore:
    def __init__(
        self, spec: ModelSpec, slots: int, most_rank: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.slots, self._spec, self._device, self._dtype = slots, spec, device, dtype
        self._most_rank = most_rank
        self._rank = max(1 << (most_rank - 1).bit_length(), _LEAST_RANK)
        self._stacks: list[Stack] = []
        self._places: dict[tuple[int, str], list[_Place]] = {}

    def add(self, inputs: range, parts: Sequence[Part]) -> Stack:
        """Makes room in every slot for projections that are computed as one."""
        widths = tuple(len(part.outputs) for part in parts)
        a, b = (
            torch.zeros(self.slots, *shape, device=self._device, dtype=self._dtype)
            for shape in ((len(parts) * self._rank, len(inputs)), (sum(widths), self._rank))
        )
        views = zip(a.chunk(len(parts), dim=1), b.split_with_sizes(widths, dim=1), strict=True)
        for part, view in zip(parts, views, strict=True):
            place = _Place(
                *view, slice(inputs.start, inputs.stop), _index(part.outputs), part.scale
            )
            self._places.setdefault(layer_module(self._spec, part.module), []).append(place)
        self._stacks.append(Stack(a, b, widths))
        return self._stacks[-1]

    def read(self, adapter: Adapter) -> list[Factors]:
        """From any thread. Raises SetupError if the adapter does not fit."""
        return read_factors(adapter, self._spec, self._most_rank, self._dtype)

    def install(self, installs: Iterable[Install]) -> None:
        """They take effect after the steps that have been launched."""
        for install in installs:
            self._fill(install.slot - 1, install.factors)

    def _fill(self, slot: int, adapter: list[Factors]) -> None:
        torch._foreach_zero_([each[slot] for stack in self._stacks for each in (stack.a, stack.b)])
        for factors in adapter:
            rank = factors.rank
            a = torch.frombuffer(factors.a, dtype=self._dtype).view(rank, -1)
            b = torch.frombuffer(factors.b, dtype=self._dtype).view(-1, rank)
            # A stage of a pipeline has no place for other stages' layers.
            for place in self._places.get((factors.layer, factors.module), ()):
                rows = b[place.outputs] if place.scale == 1 else b[place.outputs] * place.scale
                place.a[slot, :rank].copy_(a[:, place.inputs], non_blocking=True)
                place.b[slot, :, :rank].copy_(rows, non_blocking=True)


def _index(rows: Sequence[int]) -> slice | Tensor:
    start, stop = rows[0], rows[0] + len(rows)
    return slice(start, stop) if list(rows) == list(range(start, stop)) else torch.tensor(rows)
