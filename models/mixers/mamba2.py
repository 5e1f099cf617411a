"""The Mamba-2 mixer. Ranks divide its heads as they do attention's, with groups for KV heads."""

import torch
from torch import Tensor

from baton.kernels.linear.w8a8 import Input
from baton.kernels.recurrent.ssm import SsmInputs, SsmWeights
from baton.models.families.mamba2 import Mamba2Spec
from baton.models.layers.linear import ColumnLinear, Projection, RowLinear
from baton.models.layers.loader import Loader
from baton.models.layers.positions import RotaryTables
from baton.models.mixers.base import Mixer
from baton.models.mixers.mamba import channels_of, read_conv
from baton.models.parallel import Shard
from baton.models.state import RecurrentSpec, Section
from baton.models.step import Step


class Mamba2(Mixer[Mamba2Spec]):
    def __init__(
        self, load: Loader, spec: Mamba2Spec, hidden_size: int, layer: int, rotary: RotaryTables
    ) -> None:
        self._spec, self._layer, self._shard, self._kernels = spec, layer, load.shard, load.kernels
        heads, self._groups = load.shard.heads(spec.num_heads, spec.num_groups)
        inner, conv_size, size = spec.inner_size, spec.conv_size, spec.state_size

        # A checkpoint has all x, all B, then all C. Here each group's C follows its B.
        x, starts = channels_of(heads, spec.head_dim), (inner, (inner + conv_size) // 2)
        bc = [at + g * size + n for g in self._groups for at in starts for n in range(size)]
        self._conv, self._width = read_conv(load, spec, conv_size, [*x, *bc]), len(x)

        # The projection's rows are the gates, the convolution's inputs, and the time steps.
        rows = [*x, *(inner + row for row in (*x, *bc)), *(inner + conv_size + h for h in heads)]
        projection = Projection("in_proj", inner + conv_size + spec.num_heads, rows)
        self._in_proj = ColumnLinear(load, hidden_size, projection, bias=spec.bias)
        self.input_type = self._in_proj.input_type
        self._widths = [len(x), len(x) + len(bc), len(heads)]
        self._out_proj = RowLinear(load / "out_proj", inner, x, hidden_size, spec.bias)
        self._gain = load.read("norm.weight", (inner,), x)
        a_log, dt_bias, skip = (
            load.float32.read(name, (spec.num_heads,), heads) for name in ("A_log", "dt_bias", "D")
        )
        # Some configs write infinity as 1e308.
        least, most = torch.tensor(spec.time_step_limit, dtype=torch.float64).float().tolist()
        self._weights = SsmWeights(-a_log.exp()[:, None], dt_bias, skip, size, (least, most))

    @staticmethod
    def state_spec(spec: Mamba2Spec, shard: Shard) -> RecurrentSpec:
        (heads, groups), kept = shard.heads(spec.num_heads, spec.num_groups), spec.conv_kernel - 1
        sections = (
            Section("conv_x", spec.num_heads, heads, spec.head_dim * kept),
            Section("conv_bc", spec.num_groups, groups, 2 * spec.state_size * kept),
            Section("ssm", spec.num_heads, heads, spec.head_dim * spec.state_size),
        )
        # The convolution's inputs, then the scan's: its outputs and the time steps.
        convolved = len(heads) * spec.head_dim + len(groups) * 2 * spec.state_size
        return RecurrentSpec(sections, record_width=2 * convolved + len(heads))

    def __call__(self, x: Input, step: Step, keep: Tensor | None) -> Tensor:
        kernels, (state, records, batch) = self._kernels, step.recurrent(self._layer)
        gate, inputs, dt = self._in_proj(x, step.adapters).split_with_sizes(self._widths, dim=1)
        histories, width = [state["conv_x"], state["conv_bc"]], inputs.shape[1]
        xbc = kernels.causal_conv(inputs, *self._conv, histories, records[:, :width], batch)
        scanned = SsmInputs(xbc[:, : self._width], xbc[:, self._width :], dt, gate)
        y = kernels.selective_scan(scanned, self._weights, state["ssm"], records[:, width:], batch)
        if step.on_stored:
            step.on_stored(self._layer)
        if keep is not None and not len(y := y.index_select(0, keep)):
            return y
        return self._out_proj(self._normalize(y), step.adapters)

    def _normalize(self, y: Tensor) -> Tensor:
        """An RMSNorm over each group's heads. With more ranks than groups, those span ranks."""
        spec, width = self._spec, self._spec.inner_size // self._spec.num_groups
        if self._shard.size <= spec.num_groups:
            widths = [width] * len(self._groups)
            return self._kernels.section_norm(y, widths, self._gain, spec.norm_eps)
        wide, own = y.float(), self._groups.start
        squares = wide.new_zeros(len(y), spec.num_groups)
        squares[:, own] = wide.square().sum(dim=1)
        mean = self._shard.all_reduce(squares)[:, own, None] / width
        return (wide * torch.rsqrt(mean + spec.norm_eps) * self._gain).to(y.dtype)
