"""The Mamba-2 mixer. Ranks divide its heads as they do attention's, with groups for KV heads."""

from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.linear.w8a8 import Input
from baton.models.families.mamba2 import Mamba2Spec
from baton.models.layers.linear import ColumnLinear, Projection, RowLinear
from baton.models.layers.loader import Loader
from baton.models.layers.positions import RotaryTables
from baton.models.mixers.base import Mixer
from baton.models.parallel import Shard
from baton.models.state import RecurrentSpec, Section
from baton.models.step import Step

_CONV_SECTIONS = ("conv_x", "conv_b", "conv_c")


class Mamba2(Mixer[Mamba2Spec]):
    supports_graphs = False

    def __init__(
        self, load: Loader, spec: Mamba2Spec, hidden_size: int, layer: int, rotary: RotaryTables
    ) -> None:
        load = replace(load, adapters=None)
        self._spec, self._layer, self._shard, self._kernels = spec, layer, load.shard, load.kernels
        heads, self._groups = load.shard.heads(spec.num_heads, spec.num_groups)
        inner, conv_size = spec.inner_size, spec.conv_size

        # This rank's channels of the convolution's three sections, which are stored as x, B, C.
        x = _channels(0, heads, spec.head_dim)
        b = _channels(inner, self._groups, spec.state_size)
        c = _channels((inner + conv_size) // 2, self._groups, spec.state_size)
        self._convs: list[tuple[Tensor, Tensor | None]] = []
        for part in (x, b, c):
            weight = load.read("conv1d.weight", (conv_size, 1, spec.conv_kernel), part)
            bias = load.read("conv1d.bias", (conv_size,), part) if spec.conv_bias else None
            self._convs.append((weight[:, 0], bias))

        # The projection's rows are the gate, the convolution's inputs, and the time steps.
        rows = [*x, *(inner + row for row in (*x, *b, *c)), *_channels(inner + conv_size, heads, 1)]
        projection = Projection("in_proj", inner + conv_size + spec.num_heads, rows)
        self._in_proj = ColumnLinear(load, hidden_size, projection, bias=spec.bias)
        self._widths = [len(x), len(x), len(b), len(c), len(heads)]
        self._out_proj = RowLinear(load / "out_proj", inner, x, hidden_size, spec.bias)
        self._gain = load.read("norm.weight", (inner,), x)
        self._dt_bias, a_log, self._skip = (
            load.read(name, (spec.num_heads,), heads).float() for name in ("dt_bias", "A_log", "D")
        )
        self._a = -a_log.exp()

    @staticmethod
    def state_spec(spec: Mamba2Spec, shard: Shard) -> RecurrentSpec:
        (heads, groups), kept = shard.heads(spec.num_heads, spec.num_groups), spec.conv_kernel - 1
        return RecurrentSpec(
            (
                Section("conv_x", spec.num_heads, heads, spec.head_dim * kept),
                Section("conv_b", spec.num_groups, groups, spec.state_size * kept),
                Section("conv_c", spec.num_groups, groups, spec.state_size * kept),
                Section("ssm", spec.num_heads, heads, spec.head_dim * spec.state_size),
            ),
            # The convolution's inputs, and then the scan's x, dt and B.
            record_width=len(heads) * (2 * spec.head_dim + 1) + 3 * len(groups) * spec.state_size,
        )

    def __call__(self, x: Input, step: Step, keep: Tensor | None) -> Tensor:
        spec, kernels = self._spec, self._kernels
        state, records, batch = step.recurrent(self._layer)
        *conv_records, scan_records = records.tensor_split(list(accumulate(self._widths[1:4])), 1)
        gate, *sections, dt = self._in_proj(x).split_with_sizes(self._widths, dim=1)
        values, b, c = (
            kernels.causal_conv(inputs, *conv, state[name], own, batch).unflatten(1, (-1, width))
            for inputs, own, conv, name, width in zip(
                sections,
                conv_records,
                self._convs,
                _CONV_SECTIONS,
                (spec.head_dim, spec.state_size, spec.state_size),
                strict=True,
            )
        )
        time_step = self._dt_bias, *spec.time_step_limit
        inputs = values, dt, b, c
        y = kernels.ssd_scan(inputs, time_step, self._a, state["ssm"], scan_records, batch)
        if step.on_stored:
            step.on_stored(self._layer)
        y = (y + values * self._skip[:, None]).flatten(1) * F.silu(gate.float())
        if keep is not None and not len(y := y.index_select(0, keep)):
            return y.to(gate.dtype)
        return self._out_proj(self._normalize(y).to(gate.dtype) * self._gain)

    def _normalize(self, y: Tensor) -> Tensor:
        """An RMSNorm over each group's heads. With more ranks than groups, those span ranks."""
        spec, own = self._spec, slice(self._groups.start, self._groups.stop)
        grouped = y.view(len(y), len(self._groups), -1)
        squares = y.new_zeros(len(y), spec.num_groups)
        squares[:, own] = grouped.square().sum(dim=2)
        if self._shard.size > spec.num_groups:
            self._shard.all_reduce(squares)
        mean = squares[:, own, None] / (spec.inner_size // spec.num_groups)
        return (grouped * torch.rsqrt(mean + spec.norm_eps)).flatten(1)


def _channels(start: int, heads: range, width: int) -> range:
    return range(start + heads.start * width, start + heads.stop * width)
