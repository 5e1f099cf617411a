"""The pure parts: who sends which layers and heads, and which bytes a copy touches."""

import math
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.kernels.backend import torch_kernels
from baton.kernels.state import blocks
from baton.kernels.state.cache import Cache
from baton.kernels.state.pool_layout import PoolLayout, StateShard
from baton.kv_transfer.connectors.base import Piece
from baton.kv_transfer.connectors.nixl import byte_spans
from baton.kv_transfer.plan import Region, plan_transfer, split_at
from baton.kv_transfer.pool import Pool
from baton.models.parallel import Shard
from baton.proto.kv import Endpoint, Part, StateLayout

repeatable = settings(deadline=None, derandomize=True, database=None)


def ranks(tp, *groups, pp=1, layers=1):
    """Each group is its query heads and its KV heads."""
    shards = [Shard.of_process(rank, tp, pp) for rank in range(tp * pp)]
    held = [[Part.of(s.layers(layers), s.heads(*group).kv) for group in groups] for s in shards]
    return [Endpoint("tcp://", tuple(parts)) for parts in held]


def cells(region):
    return set(product([region.tensor], region.layers, region.heads))


def cells_of(endpoint):
    return set().union(*(cells(Region.of(*each)) for each in enumerate(endpoint.parts)))


@st.composite
def two_workers(draw):
    sizes = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 8)), min_size=1, max_size=3)
    groups = [(kv_heads * queries, kv_heads) for kv_heads, queries in draw(sizes)]
    degree = st.integers(1, min(heads for heads, _ in groups))
    layers = draw(st.integers(1, 9))
    stages = st.integers(1, min(layers, 4))
    return [ranks(draw(degree), *groups, pp=draw(stages), layers=layers) for _ in range(2)]


@repeatable
@given(two_workers())
def test_each_wanted_head_of_a_layer_comes_once_from_a_rank_that_holds_it(workers):
    senders, receivers = workers
    shares = plan_transfer(senders, receivers)
    sent = Counter((each.receiver, cell) for each in shares for cell in cells(each.region))
    wanted = ((rank, cell) for rank, each in enumerate(receivers) for cell in cells_of(each))
    assert sent == Counter(wanted)
    held = [cells_of(sender) for sender in senders]
    assert all(cells(share.region) <= held[share.sender] for share in shares)
    # One region for a pair and a group.
    assert len({(each.sender, each.receiver, each.region.tensor) for each in shares}) == len(shares)


@repeatable
@given(two_workers(), st.integers(0, 10))
def test_a_split_parts_the_first_groups_early_layers_from_the_rest(workers, layer):
    def sent(shares):
        assert all(share.region.layers for share in shares)
        return sorted((cell, *share[:2]) for share in shares for cell in cells(share.region))

    shares = plan_transfer(*workers)
    early = [each for each in sent(shares) if each[0] < (0, layer)]
    below, rest = split_at(shares, (layer, 0, 0))
    assert sent(below) == early
    assert sent(rest) == sent(shares)[len(early) :]


@repeatable
@given(st.integers(1, 130), st.integers(1, 16))
def test_stages_have_all_layers_in_order_and_the_last_has_fewest(spare, stages):
    parts = [Shard(0, 1, stage, stages).layers(stages + spare) for stage in range(stages)]
    assert [layer for part in parts for layer in part] == list(range(stages + spare))
    assert len(parts[-1]) == min(map(len, parts)) >= max(map(len, parts)) - 1


@repeatable
@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 4))
def test_between_equal_degrees_each_rank_sends_one_share(kv_heads, tp, pp):
    both = ranks(tp, (12 * kv_heads, kv_heads), pp=pp, layers=7)
    assert sorted(share.sender for share in plan_transfer(both, both)) == list(range(tp * pp))


@repeatable
@given(st.integers(1, 4), st.integers(1, 16), st.integers(1, 16))
def test_ranks_that_hold_the_same_head_share_the_work(kv_heads, sending, receiving):
    senders, receivers = (ranks(tp, (16 * kv_heads, kv_heads)) for tp in (sending, receiving))
    shares = plan_transfer(senders, receivers)
    for head in range(kv_heads):
        turns = Counter(share.sender for share in shares if head in share.region.heads)
        holders = [rank for rank, each in enumerate(senders) if head in range(*each.parts[0].heads)]
        assert max(turns[rank] for rank in holders) - min(turns[rank] for rank in holders) <= 1


@pytest.mark.parametrize(
    ("parts", "complaint"),
    [
        ([Part((0, 1), (0, 2**31 - 1))], "no rank holds head 2 of layer 0"),
        ([Part((0, 2**31 - 1), (0, 1))], "no rank holds head 0 of layer 1"),
        ([Part((0, 1), (0, 1))] * 2, "different state tensors"),
    ],
)
def test_a_receiver_of_another_shape_is_refused(parts, complaint):
    with pytest.raises(ValueError, match=complaint):
        plan_transfer(ranks(2, (4, 2)), [Endpoint("tcp://", tuple(parts))])


@st.composite
def copies(draw):
    """Two pools of one group, and a piece that both have room for."""
    layout, count = StateLayout("target", 4, 2, 4, 3, "float32"), draw(st.integers(1, 24))
    firsts = [draw(st.integers(0, 3)) for _ in range(2)]
    layers, heads = (range(first, draw(st.integers(first + 1, 4))) for first in firsts)
    caches, slots = [], []
    for _ in range(2):
        held = [
            range(draw(st.integers(0, each.start)), draw(st.integers(each.stop, 4)))
            for each in (heads, layers)
        ]
        size, start = draw(st.sampled_from([1, 3, 4, 8])), draw(st.integers(0, 7))
        shards, blocks_per_slab = (StateShard(layout, *held),), (1,)
        if draw(st.booleans()):  # strided, in slabs that it shares with another group
            other = StateShard(StateLayout("other", 9, 1, 5, 7, "float16", group=1), range(5))
            shards, blocks_per_slab = (*shards, other), (draw(st.integers(1, 3)), 2)
        slabs = math.ceil((start + count) / size)
        cache = Cache(PoolLayout(shards, size, slabs, blocks_per_slab), torch.device("cpu"))
        cache.tensors[0].uniform_()
        table = draw(st.permutations(range(1, cache.layout.num_blocks(0))))
        places = [table[at // size] * size + at % size for at in range(start, start + count)]
        caches.append(cache)
        slots.append(np.array(places, np.int32))
    return *caches, Piece(Region(0, layers, heads), *slots)


def copy_on_host(source, target, piece):
    own, other = (Pool(cache, torch_kernels()).view(piece.region) for cache in (source, target))
    Pool(source, torch_kernels()).copy(own, piece.source_slots, other, piece.target_slots)


def copy_byte_spans(source, target, piece):
    sides = [([0], cache.layout) for cache in (source, target)]
    read, written = source.buffers[0], target.buffers[0]
    for start, to, length in byte_spans(piece, *sides):
        written[to : to + length] = read[start : start + length]


@pytest.mark.parametrize("copy", [copy_on_host, copy_byte_spans])
@repeatable
@given(copies())
def test_a_copy_by_runs_equals_the_kernel(copy, case):
    source, target, piece = case
    expected, (_, layers, heads) = target.tensors[0].clone(), piece.region

    def narrowed(tensor, held):
        some = tensor.narrow(0, held.layers.index(layers[0]), len(layers))
        return some.narrow(3, held.heads.index(heads[0]), len(heads))

    blocks.copy_slots(
        narrowed(source.tensors[0], source.shards[0]),
        torch.from_numpy(piece.source_slots),
        narrowed(expected, target.shards[0]),
        torch.from_numpy(piece.target_slots),
    )
    copy(source, target, piece)
    assert torch.equal(target.tensors[0], expected)


def test_like_pools_need_one_span_for_a_block_of_a_plane():
    shard = StateShard(StateLayout("target", 32, 2, 8, 128, "bfloat16"), range(8))
    slots, side = np.arange(16, dtype=np.int32), ([0], PoolLayout((shard,), 16, 9))
    spans = byte_spans(Piece(Region(0, range(32), range(8)), slots + 16, slots + 80), side, side)
    assert spans[:, 2].tolist() == [8 * 16 * 128 * 2] * 64
