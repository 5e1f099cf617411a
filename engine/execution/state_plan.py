"""Turns the state specs of a target and its draft into cache groups and tensors.

Layers with equal specs share a tensor. Tensors whose layers keep their state equally long share a
cache group, and so a block table: another head size or a draft's KV costs the scheduler nothing.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs

from baton.engine.cache.layout import CacheLayout, Policy, fit_slab
from baton.kernels.state.pool_layout import ALIGNMENT, PoolLayout, StateShard
from baton.models.parallel import Shard
from baton.models.state import KVSpec, LatentSpec, RecurrentSpec, StateSpec
from baton.proto.kv import StateLayout

TARGET = "target"

StateSpecs = Sequence[StateSpec | None]  # by layer


class LayerSet(NamedTuple):
    """The layers of one model that have one spec, and are in this rank's stage."""

    spec: StateSpec
    layers: tuple[int, ...]
    group: int
    tensors: range  # one, or one for each section


@dataclass(frozen=True)
class StatePlan:
    cache: CacheLayout  # equal on all ranks
    pool: PoolLayout  # this rank's
    layer_sets: Mapping[str, list[LayerSet]]  # by model


def plan_state(
    models: Mapping[str, StateSpecs], shard: Shard, block_size: int, dtype: str, kv_dtype: str
) -> StatePlan:
    """Plans the cache groups and tensors of `models`, which are by name with the target first."""
    policies = sorted({_policy(spec) for specs in models.values() for spec in specs if spec})
    shards: list[StateShard] = []
    layer_sets: dict[str, list[LayerSet]] = {model: [] for model in models}
    for model, specs in models.items():
        # A head reads the target's final states, so it is in the last stage.
        count = len(specs)
        stage = shard.layers(count) if model == TARGET else range(count * shard.is_last_stage)
        for number, spec in enumerate(dict.fromkeys(filter(None, specs))):
            layers = [layer for layer, each in enumerate(specs) if each == spec]
            own = range(bisect_left(layers, stage.start), bisect_left(layers, stage.stop))
            own_layers, first = tuple(layers[own.start : own.stop]), len(shards)
            group = policies.index(_policy(spec))
            name = f"{model}.{number}" if number else model
            base = StateLayout(name, len(layers), 1, 1, 1, dtype, group)
            # A draft writes after the target, and snapshots are taken at the end of a step.
            is_early = model == TARGET and not isinstance(spec, RecurrentSpec)
            for layout, heads in _tensors(spec, base, shard, kv_dtype):
                shards.append(StateShard(layout, heads, own, own_layers if is_early else ()))
            if own_layers:
                tensors = range(first, len(shards))
                layer_sets[model].append(LayerSet(spec, own_layers, group, tensors))

    # All ranks must number their blocks alike, so slabs are fitted to the undivided model.
    undivided = tuple(StateShard(each.layout, range(each.layout.heads)) for each in shards)
    whole, blocks_per_slab = PoolLayout(undivided, block_size), tuple[int, ...]([1])
    if len(policies) > 1:
        whole = replace(whole, blocks_per_slab=(1,) * len(policies))
        blocks_per_slab = fit_slab(list(map(whole.block_bytes, range(len(policies)))), ALIGNMENT)
    return StatePlan(
        CacheLayout(block_size, tuple(policies), blocks_per_slab),
        PoolLayout(tuple(shards), block_size, blocks_per_slab=blocks_per_slab),
        layer_sets,
    )


def _policy(spec: StateSpec) -> Policy:
    if isinstance(spec, KVSpec) and spec.window:
        return Policy(window=spec.window, chunked=spec.chunked)
    return Policy(isinstance(spec, RecurrentSpec))


def _tensors(
    spec: StateSpec, base: StateLayout, shard: Shard, kv_dtype: str
) -> Iterator[tuple[StateLayout, range]]:
    """The tensors of a spec, each with the heads that this rank holds."""
    if isinstance(spec, KVSpec):
        heads, width = spec.num_kv_heads, spec.head_dim
        layout = structs.replace(base, planes=2, heads=heads, head_dim=width, dtype=kv_dtype)
        yield layout, shard.heads(spec.num_heads, heads).kv
    elif isinstance(spec, LatentSpec):
        dtype = kv_dtype if spec.num_heads else spec.dtype or base.dtype
        yield structs.replace(base, head_dim=spec.width, dtype=dtype), range(1)
    else:
        for section in spec.sections:
            name = f"{base.name}.{section.name}"
            form = base.layers, 1, section.num_heads, section.width, section.dtype
            yield StateLayout(name, *form, base.group, per_token=False), section.own_heads
