"""A layer's attention: its projections, from however a checkpoint lays them out, and its scores."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from baton.kernels.attention_plan import Scoring
from baton.kernels.rope import HeadNorm
from baton.kernels.w8a8 import Input
from baton.models.layers import Loader, Outputs, norm_gain
from baton.models.lora_linear import AdaptedColumns, AdaptedRows
from baton.models.parallel import Heads
from baton.models.positions import alibi_slopes, paired_order
from baton.models.spec import ModelSpec
from baton.models.state import KVSpec
from baton.models.step import KVState, Step
from baton.proto.errors import SetupError


class Attention:
    """In three stages, so that a last layer can stop early or drop the tokens nobody samples."""

    def __init__(
        self, load: Loader, spec: ModelSpec, rotations: Tensor, inputs: int, window: int
    ) -> None:
        dim, own = spec.head_dim, load.shard.heads(spec.heads, spec.kv_heads)
        # The cache holds keys and values divided by their scales, and their readers make up for it.
        k_scale, v_scale = (_kv_scale(load, plane) for plane in "kv")
        scales, self._norm = [k_scale, 1 / k_scale, 1 / v_scale], None
        if spec.head_norm:  # it would undo a scale that came before it
            query, key = (
                norm_gain(load / name, spec, dim).float() for name in ("q_norm", "k_norm")
            )
            self._norm = HeadNorm(torch.stack((query * k_scale, key / k_scale)), spec.norm_eps)
            scales[:2] = 1, 1
        self._qkv = AdaptedColumns(load, inputs, *_qkv_rows(spec, own, scales), bias=spec.qkv_bias)
        self.input_type = self._qkv.input_type
        part = range(own.query.start * dim, own.query.stop * dim)
        output, hidden = load / spec.names.output, spec.hidden_size
        self.project = AdaptedRows(
            output, spec.heads * dim, part, hidden, spec.output_bias, v_scale
        )

        slopes = None
        if spec.positions == "alibi":
            slopes = rotations.new_tensor(alibi_slopes(spec.heads))[list(own.query)]
        # A window that holds the whole context hides nothing, and attention is faster with none.
        window = window if window < len(rotations) else 0
        self._scoring = Scoring(spec.attention_scale, spec.attention_cap, slopes, window)
        self._kernels, self._rotations = load.kernels, rotations

    def store(self, x: Input, step: Step, state: KVState) -> Tensor:
        """Writes the tokens' keys and values, and returns their queries."""
        qkv = self._qkv(x, step.adapters)
        return self._kernels.rope_and_store(
            qkv, self._rotations, step.positions, state.slots, state.cache, self._norm
        )

    def attend(self, queries: Tensor, state: KVState, first_key: int = 0) -> Tensor:
        scoring = self._scoring._replace(first_key=first_key) if first_key else self._scoring
        return self._kernels.paged_attention(queries, state.cache, state.attention, scoring)


def kv_specs(spec: ModelSpec) -> list[KVSpec]:
    """The state spec of each layer of a model that has attention in all of them."""
    windows = spec.windows or (0,) * spec.layers
    return [KVSpec(spec.heads, spec.kv_heads, spec.head_dim, window) for window in windows]


def _qkv_rows(spec: ModelSpec, own: Heads, scales: Sequence[float]) -> list[Outputs]:
    """Where a checkpoint keeps this rank's queries, keys and values."""
    dim, group = spec.head_dim, spec.heads // spec.kv_heads
    names, counts = ["q_proj", "k_proj", "v_proj"], [spec.heads, spec.kv_heads, spec.kv_heads]
    places: list[Sequence[int]] = [own.query, own.kv, own.kv]  # in heads
    if spec.names.qkv:
        names, counts = [spec.names.qkv] * 3, [sum(counts)] * 3
        if spec.grouped_qkv:
            places[0] = [head + head // group * 2 for head in own.query]
            keys, to_value = [head * (group + 2) + group for head in own.kv], 1
        else:
            keys, to_value = [spec.heads + head for head in own.kv], spec.kv_heads
        places[1:] = keys, [key + to_value for key in keys]
    orders = [paired_order(spec)] * 2 + [list(range(dim))]
    return [
        Outputs(name, count * dim, [head * dim + row for head in heads for row in order], scale)
        for name, count, heads, order, scale in zip(
            names, counts, places, orders, scales, strict=True
        )
    ]


def _kv_scale(load: Loader, plane: str) -> float:
    """The checkpoint's, raised to a power of two: that folds into weights with no rounding, and
    costs a floating-point format no precision."""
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
