"""The Mamba mixer. Ranks divide its channels, and add up their terms of the scan's parameters."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from baton.kernels.linear.w8a8 import Input
from baton.kernels.recurrent.ssm import SsmInputs, SsmWeights
from baton.models.families.mamba import MambaSpec, StateSpaceSpec
from baton.models.layers.linear import ColumnLinear, Projection, RowLinear
from baton.models.layers.loader import Loader
from baton.models.layers.positions import RotaryTables
from baton.models.mixers.base import Mixer
from baton.models.parallel import Shard
from baton.models.state import RecurrentSpec, Section
from baton.models.step import Step
from baton.proto.errors import SetupError

_BUNDLE = 32  # channels that stay on one rank. To the cache and to transfers, they are a head.


class Mamba(Mixer[MambaSpec]):
    def __init__(
        self, load: Loader, spec: MambaSpec, hidden_size: int, layer: int, rotary: RotaryTables
    ) -> None:
        self._spec, self._layer, self._kernels = spec, layer, load.kernels
        inner, rank, size = spec.inner_size, spec.time_step_rank, spec.state_size
        own = channels_of(*_own_bundles(spec, load.shard))
        rows = [*own, *(inner + row for row in own)]  # the convolution's inputs, then the gates
        self._in_proj = ColumnLinear(
            load, hidden_size, Projection("in_proj", 2 * inner, rows), bias=spec.bias
        )
        self.input_type = self._in_proj.input_type
        self._conv = read_conv(load, spec, inner, own)
        # These two are small, and an error in a time step lasts: --quantization leaves them alone.
        self._x_proj = RowLinear(load.unrounded / "x_proj", inner, own, rank + 2 * size, False)
        # The scan adds this one's bias in float32, unless an adapter may replace that bias.
        has_bias, time_steps = load.adapters is not None, Projection("dt_proj", inner, own)
        self._dt_proj = ColumnLinear(load.unrounded, rank, time_steps, bias=has_bias)
        self._out_proj = RowLinear(load / "out_proj", inner, own, hidden_size, spec.bias)

        exact = load.float32
        decay = -exact.read("A_log", (inner, size), own).exp()
        dt_bias, skip = (exact.read(name, (inner,), own) for name in ("dt_proj.bias", "D"))
        self._weights = SsmWeights(decay, dt_bias * (not has_bias), skip, size)
        self._widths, self._gain = (rank, size, size), decay.new_ones(rank + 2 * size)
        if spec.norm_gains:
            norms = zip(("dt", "b", "c"), self._widths, strict=True)
            self._gain = torch.cat([exact.read(f"{x}_layernorm.weight", (n,)) for x, n in norms])

    @staticmethod
    def state_spec(spec: MambaSpec, shard: Shard) -> RecurrentSpec:
        own, width = _own_bundles(spec, shard)
        bundles, channels = spec.inner_size // width, len(own) * width
        sections = (
            Section("conv", bundles, own, width * (spec.conv_kernel - 1)),
            Section("ssm", bundles, own, width * spec.state_size),
        )
        # The convolution's input, then the scan's x, B and C, and time step.
        return RecurrentSpec(sections, record_width=3 * channels + 2 * spec.state_size)

    def __call__(self, x: Input, step: Step, keep: Tensor | None) -> Tensor:
        spec, kernels, adapters = self._spec, self._kernels, step.adapters
        state, records, batch = step.recurrent(self._layer)
        inputs, gate = self._in_proj(x, adapters).chunk(2, dim=1)
        width, rank = gate.shape[1], spec.time_step_rank
        values = kernels.causal_conv(
            inputs, *self._conv, [state["conv"]], records[:, :width], batch
        )
        selection = self._x_proj(values, adapters)
        if spec.norm_eps is not None:
            selection = kernels.section_norm(selection, self._widths, self._gain, spec.norm_eps)
        dt = self._dt_proj(selection[:, :rank], adapters)
        scanned = SsmInputs(values, selection[:, rank:], dt, gate)
        y = kernels.selective_scan(scanned, self._weights, state["ssm"], records[:, width:], batch)
        if step.on_stored:
            step.on_stored(self._layer)
        if keep is not None and not len(y := y.index_select(0, keep)):
            return y
        return self._out_proj(y, adapters)


def read_conv(
    load: Loader, spec: StateSpaceSpec, channels: int, own: Sequence[int]
) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias of the channels `own` of a mixer's convolution."""
    weight = load.rows("conv1d.weight", (channels, 1, spec.conv_kernel), own)[:, 0]
    return weight, load.rows("conv1d.bias", (channels,), own) if spec.conv_bias else None


def channels_of(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)


def _own_bundles(spec: MambaSpec, shard: Shard) -> tuple[range, int]:
    """This rank's bundles of channels, and the channels in each."""
    width = math.gcd(spec.inner_size, _BUNDLE)
    if shard.size > spec.inner_size // width:
        raise SetupError(f"{shard.size} ranks are too many for {spec.inner_size} Mamba channels")
    return shard.part(spec.inner_size // width), width
