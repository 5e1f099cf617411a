"""Causal attention over paged KV, with its projections, however a checkpoint lays them out."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from baton.kernels.attention.plan import AttentionBatch, Scoring
from baton.kernels.attention.ranged import KeyRanges
from baton.kernels.linear.w8a8 import Input
from baton.models.layers.linear import ColumnLinear, Projection, RowLinear
from baton.models.layers.loader import Loader
from baton.models.layers.positions import RotaryTables
from baton.models.mixers.base import Mixer
from baton.models.mixers.qk_norm import QKLayerNorm, QKNorm
from baton.models.parallel import Heads, Shard
from baton.models.state import KVSpec
from baton.models.step import Step, StepMedia
from baton.models.traits import AttentionSpec
from baton.proto.errors import SetupError


class Attention(Mixer[AttentionSpec]):
    def __init__(
        self,
        load: Loader,
        spec: AttentionSpec,
        hidden_size: int,
        layer: int,
        rotary: RotaryTables,
        input_size: int | None = None,
    ) -> None:
        """`input_size`, if not `hidden_size`, is for EAGLE-3 heads."""
        dim, own = spec.head_dim, load.shard.heads(spec.num_heads, spec.num_kv_heads)
        order = rotary.paired_order(dim, spec.interleaved_rope)
        self._layer, self._stores = layer, spec.kv_layer is None
        self._kv_layer = layer if spec.kv_layer is None else spec.kv_layer
        kv_load = replace(load, prefix=load.prefix.replace(f".{layer}.", f".{self._kv_layer}."))
        # The cache holds keys and values divided by their scales. Queries and outputs undo that.
        k_scale, v_scale = (_kv_scale(kv_load, plane) for plane in "kv")
        scales = [k_scale, 1 / k_scale, 1 / v_scale]
        self._norm: QKNorm | QKLayerNorm | None = None
        if spec.qk_norm:  # it would cancel a scale that came before it
            norm_class = QKLayerNorm if spec.qk_norm.kind == "layer_no_bias" else QKNorm
            self._norm = norm_class(load, spec, own, scales, order)
            scales = [1, 1, 1 if spec.value_norm else scales[2]]
        qkv = _qkv_projections(spec, own, scales, order)[: 3 if self._stores else 1]
        self._gate_width = len(own.query) * dim if spec.output_gate else 0
        if spec.output_gate:
            assert scales[0] == 1  # the gates share the queries' projection
            qkv[0] = _with_gates(qkv[0], own.query, dim)
        self._qkv = ColumnLinear(load, input_size or hidden_size, *qkv, bias=spec.qkv_bias)
        self.input_type, self._bounds = self._qkv.input_type, None
        if spec.clip_qkv:  # by column, since the scales are folded into the weights
            bounds = [spec.clip_qkv * part.scale for part in qkv for _ in part.rows]
            upper = torch.tensor(bounds, dtype=load.weights.dtype, device=load.weights.device)
            self._bounds = -upper, upper
        width, part = spec.num_heads * dim, range(own.query.start * dim, own.query.stop * dim)
        self._output = RowLinear(
            load / spec.output, width, part, hidden_size, spec.output_bias, v_scale
        )

        self._rotations = rotary.table(layer, dim) if spec.rope and rotary.rotates else None
        self._temperature, self._bidirectional_media = spec.temperature, spec.bidirectional_media
        self._scoring = _scoring(load, spec, own.query, rotary.context)
        self._kernels, self._hidden_size = load.kernels, hidden_size

    @staticmethod
    def state_spec(spec: AttentionSpec, shard: Shard) -> KVSpec | None:
        if spec.kv_layer is not None:
            return None
        return KVSpec(spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.window, spec.chunked)

    def __call__(self, x: Input, step: Step, keep: Tensor | None) -> Tensor:
        """The attention's output. In a layer that reads another's KV, `x` has only `keep`."""
        kernels, (cache, slots, batch) = self._kernels, step.kv(self._kv_layer)
        qkv, gates = self._qkv(x, step.adapters), None
        if self._bounds:
            qkv.clamp_(*self._bounds)
        if keep is not None and not self._stores:
            qkv = qkv.new_zeros(len(slots), qkv.shape[1]).index_copy_(0, keep.long(), qkv)
        if self._gate_width:
            gates, qkv = qkv[:, : self._gate_width], qkv[:, self._gate_width :]
        written = cache if self._stores else cache[:, :, :0]
        norm = self._norm(qkv) if self._norm else None
        rotations, positions = self._rotations, step.positions
        if step.rope_positions is not None and rotations is not None:
            positions = step.rope_positions
            rotations = rotations if step.rotations is None else step.rotations
        queries = kernels.rope_and_store(
            qkv, rotations, positions, slots, written, norm, self._temperature
        )
        if step.on_stored:
            step.on_stored(self._layer)
        if keep is not None and not len(keep):
            return qkv.new_empty(0, self._hidden_size)
        wanted = batch if keep is None else batch.ends_only()
        attended = kernels.paged_attention(queries, cache, wanted, self._scoring)
        if self._bidirectional_media and step.media:
            ranges = _media_ranges(batch, step.media, self._scoring.window)
            scale = self._scoring.scale or queries.shape[2] ** -0.5
            again = kernels.ranged_attention(queries, cache, batch, ranges, scale, None)
            attended.index_copy_(0, step.media.places, again.index_select(0, step.media.places))
        if keep is not None:
            attended = attended.index_select(0, keep)
        if gates is not None:
            attended *= (gates if keep is None else gates.index_select(0, keep)).sigmoid()
        return self._output(attended, step.adapters)


def _media_ranges(batch: AttentionBatch, media: StepMedia, window: int) -> KeyRanges:
    """The keys that each token of a picture sees: from its window's start to its run's end.

    Other tokens get an empty range.
    """
    if (key := ("media", window)) not in batch.derived:
        positions = batch.positions.int()
        firsts = (positions - window + 1).clamp_(min=0) if window else torch.zeros_like(positions)
        run_ends = (positions.index_select(0, media.places) + media.run_left).int()
        ends = torch.zeros_like(positions).index_copy_(0, media.places, run_ends)
        batch.derived[key] = KeyRanges(firsts, ends)
    ranges: KeyRanges = batch.derived[key]
    return ranges


def _scoring(load: Loader, spec: AttentionSpec, heads: range, context: int) -> Scoring:
    slopes = sinks = None
    if spec.alibi:
        slopes = torch.tensor(spec.alibi, device=load.weights.device)[list(heads)]
    if spec.sinks:
        sinks = load.read("sinks", (spec.num_heads,), heads).float()
    # A window that holds the whole context hides nothing, and attention is faster with none.
    window = spec.window if spec.window < context else 0
    chunked = spec.chunked and window > 0
    return Scoring(spec.scale, spec.softcap, slopes, window, spec.first_key, chunked, sinks)


def _qkv_projections(
    spec: AttentionSpec, own: Heads, scales: Sequence[float], paired_order: list[int]
) -> list[Projection]:
    """Where a checkpoint keeps this rank's queries, keys and values."""
    dim, heads, kv_heads = spec.head_dim, spec.num_heads, spec.num_kv_heads
    names, counts = ["q_proj", "k_proj", spec.value], [heads, kv_heads, kv_heads]
    places: list[Sequence[int]] = [own.query, own.kv, own.kv]  # in heads
    if spec.qkv:
        names, counts, group = [spec.qkv] * 3, [sum(counts)] * 3, heads // kv_heads
        if spec.grouped_qkv:
            places[0] = [head + head // group * 2 for head in own.query]
            keys, to_value = [head * (group + 2) + group for head in own.kv], 1
        else:
            keys, to_value = [heads + head for head in own.kv], kv_heads
        places[1:] = keys, [key + to_value for key in keys]
    orders = [paired_order, paired_order, list(range(dim))]
    return [
        Projection(name, count * dim, [head * dim + row for head in held for row in order], scale)
        for name, count, held, order, scale in zip(
            names, counts, places, orders, scales, strict=True
        )
    ]


def _with_gates(queries: Projection, heads: range, dim: int) -> Projection:
    """The output gates and then `queries`, from a matrix with each head's query, then gate."""
    gates = [(2 * head + 1) * dim + row for head in heads for row in range(dim)]
    rows = [row + row // dim * dim for row in queries.rows]
    return queries._replace(outputs=2 * queries.outputs, rows=gates + rows)


def _kv_scale(load: Loader, plane: str) -> float:
    """The checkpoint's scale for fp8 keys ("k") or values ("v"), rounded up to a power of two.

    A power of two folds into the weights exactly, and costs a floating-point format no precision.
    """
    names = (
        f"{plane}_scale",
        f"{plane}_proj.{plane}_scale",
        f"{plane}_proj.output_scale",
        "kv_scale",
    )
    name = next(filter(load.has, names), None) if load.fp8_kv else None
    if name is None:
        return 1
    if not 0 < (scale := load.weights.largest(load.prefix + name)) < math.inf:
        raise SetupError(f"{load.prefix}{name} is {scale}, which is no scale")
    return 2.0 ** math.ceil(math.log2(scale))
