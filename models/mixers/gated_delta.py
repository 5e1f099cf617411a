"""The Gated DeltaNet mixer. Ranks divide its key heads, each with its value heads."""

from torch import Tensor

from baton.kernels.linear.w8a8 import Input
from baton.kernels.recurrent.delta import DeltaMemory, DeltaWeights
from baton.models.families.qwen3_5 import GatedDeltaSpec
from baton.models.layers.linear import ColumnLinear, Projection, RowLinear
from baton.models.layers.loader import Loader
from baton.models.layers.positions import RotaryTables
from baton.models.mixers.base import Mixer
from baton.models.parallel import Shard
from baton.models.state import RecurrentSpec, Section
from baton.models.step import Step
from baton.proto.errors import SetupError


class GatedDelta(Mixer[GatedDeltaSpec]):
    def __init__(
        self, load: Loader, spec: GatedDeltaSpec, hidden_size: int, layer: int, rotary: RotaryTables
    ) -> None:
        self._layer, self._kernels = layer, load.kernels
        key_heads, value_heads = _own_heads(spec, load.shard)
        values = range(value_heads.start * spec.value_dim, value_heads.stop * spec.value_dim)
        channels = _conv_channels(spec, key_heads)
        wide, narrow = _projections(spec, key_heads, value_heads, channels, values)
        # The rates' few rows are not quantised, so beside quantised rows they are a second product.
        self._rates = None
        if load.quantization.schemes or load.quantization.at_load:
            self._rates = ColumnLinear(load.unrounded, hidden_size, *narrow)
        self._in_proj = ColumnLinear(load, hidden_size, *wide, *() if self._rates else narrow)
        self._width = len(channels) + len(values)
        self._out_proj = RowLinear(load / "out_proj", spec.value_size, values, hidden_size, False)

        conv = load.rows("conv1d.weight", (spec.conv_size, 1, spec.conv_kernel), channels)[:, 0]
        a_log, dt_bias = (
            load.float32.read(name, (spec.num_value_heads,), value_heads)
            for name in ("A_log", "dt_bias")
        )
        gain = load.read("norm.weight", (spec.value_dim,))
        self._weights = DeltaWeights(
            conv, -a_log.exp(), dt_bias, gain, spec.norm_eps, spec.key_dim, spec.group
        )

    @staticmethod
    def state_spec(spec: GatedDeltaSpec, shard: Shard) -> RecurrentSpec:
        key_heads, value_heads = _own_heads(spec, shard)
        channels = spec.conv_size // spec.num_key_heads
        return RecurrentSpec(
            (
                Section("conv", spec.num_key_heads, key_heads, channels * (spec.conv_kernel - 1)),
                Section("delta", spec.num_value_heads, value_heads, spec.key_dim * spec.value_dim),
            ),
            record_width=len(key_heads) * channels + 2 * len(value_heads),
        )

    def __call__(self, x: Input, step: Step, keep: Tensor | None) -> Tensor:
        state, records, batch = step.recurrent(self._layer)
        projected = self._in_proj(x, step.adapters)
        rates = self._rates(x, step.adapters) if self._rates else projected[:, self._width :]
        memory = DeltaMemory(state["conv"], state["delta"], records)
        inputs = projected[:, : self._width]
        y = self._kernels.gated_delta(inputs, rates, self._weights, memory, batch)
        if step.on_stored:
            step.on_stored(self._layer)
        if keep is not None and not len(y := y.index_select(0, keep)):
            return y
        return self._out_proj(y, step.adapters)


def _own_heads(spec: GatedDeltaSpec, shard: Shard) -> tuple[range, range]:
    """This rank's key heads, and its value heads."""
    if shard.size > spec.num_key_heads:
        raise SetupError(f"{shard.size} ranks are too many for {spec.num_key_heads} DeltaNet heads")
    own = shard.part(spec.num_key_heads)
    return own, range(own.start * spec.group, own.stop * spec.group)


def _conv_channels(spec: GatedDeltaSpec, key_heads: range) -> list[int]:
    """The channels of `key_heads`, head by head. They are stored as all q, all k, then all v."""
    keys, values = spec.num_key_heads * spec.key_dim, spec.group * spec.value_dim
    sections = ((0, spec.key_dim), (keys, spec.key_dim), (2 * keys, values))
    return [
        start + head * width + at
        for head in key_heads
        for start, width in sections
        for at in range(width)
    ]


def _projections(
    spec: GatedDeltaSpec, key_heads: range, value_heads: range, channels: list[int], values: range
) -> tuple[list[Projection], list[Projection]]:
    """The rows that give the convolution's inputs and the gates, and those that give b and a."""
    if not spec.interleaved:
        qkv = Projection("in_proj_qkv", spec.conv_size, channels)
        rates = [Projection(f"in_proj_{x}", spec.num_value_heads, value_heads) for x in "ba"]
        return [qkv, Projection("in_proj_z", spec.value_size, values)], rates

    def by_head(name: str, *widths: int) -> list[Projection]:
        """A matrix that has both parts for one key head after another, sorted by part."""
        size, parts = sum(widths), (range(widths[0]), range(widths[0], sum(widths)))
        rows = [head * size + at for part in parts for head in key_heads for at in part]
        return [Projection(name, spec.num_key_heads * size, rows)]

    inputs, gates = spec.conv_size // spec.num_key_heads, spec.group * spec.value_dim
    return by_head("in_proj_qkvz", inputs, gates), by_head("in_proj_ba", spec.group, spec.group)
