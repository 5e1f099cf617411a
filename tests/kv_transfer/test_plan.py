"""The pure parts: who sends which heads, and which bytes a copy touches."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.kernels import blocks
from baton.kernels.backend import torch_kernels
from baton.kernels.cache import Cache, Group
from baton.kv_transfer.connector import Piece
from baton.kv_transfer.nixl_connector import byte_spans
from baton.kv_transfer.plan import plan_shares
from baton.kv_transfer.pool import Pool
from baton.models.parallel import Shard
from baton.proto.kv import Endpoint, GroupLayout

repeatable = settings(deadline=None, derandomize=True, database=None)


def ranks(tp, *groups):
    """Each group is its query heads and its KV heads."""
    held = [[Shard(rank, tp).heads(*group).kv for group in groups] for rank in range(tp)]
    return [Endpoint("tcp://", tuple((kv.start, kv.stop) for kv in each)) for each in held]


@st.composite
def two_workers(draw):
    sizes = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 8)), min_size=1, max_size=3)
    groups = [(kv_heads * queries, kv_heads) for kv_heads, queries in draw(sizes)]
    degree = st.integers(1, min(heads for heads, _ in groups))
    return ranks(draw(degree), *groups), ranks(draw(degree), *groups)


@repeatable
@given(two_workers())
def test_each_wanted_head_comes_once_from_a_rank_that_holds_it(workers):
    senders, receivers = workers
    shares = plan_shares(senders, receivers)
    sent = Counter((each.receiver, each.group, head) for each in shares for head in each.heads)
    assert sent == Counter(
        (rank, group, head)
        for rank, endpoint in enumerate(receivers)
        for group, heads in enumerate(endpoint.heads)
        for head in range(*heads)
    )
    for share in shares:
        assert set(share.heads) <= set(range(*senders[share.sender].heads[share.group]))
    assert len({share[:3] for share in shares}) == len(shares)  # one run for a pair and a group


@repeatable
@given(st.integers(1, 12), st.integers(1, 12))
def test_between_equal_degrees_each_rank_sends_one_share(kv_heads, tp):
    both = ranks(tp, (12 * kv_heads, kv_heads))
    assert sorted(share.sender for share in plan_shares(both, both)) == list(range(tp))


@repeatable
@given(st.integers(1, 4), st.integers(1, 16), st.integers(1, 16))
def test_ranks_that_hold_the_same_head_share_the_work(kv_heads, sending, receiving):
    senders, receivers = (ranks(tp, (16 * kv_heads, kv_heads)) for tp in (sending, receiving))
    shares = plan_shares(senders, receivers)
    for head in range(kv_heads):
        turns = Counter(share.sender for share in shares if head in share.heads)
        holders = [rank for rank, each in enumerate(senders) if head in range(*each.heads[0])]
        assert max(turns[rank] for rank in holders) - min(turns[rank] for rank in holders) <= 1


@pytest.mark.parametrize(
    ("heads", "complaint"),
    [(((0, 2**31 - 1),), "no rank holds head 2"), (((0, 1), (0, 1)), "different cache groups")],
)
def test_a_receiver_of_another_shape_is_refused(heads, complaint):
    with pytest.raises(ValueError, match=complaint):
        plan_shares(ranks(2, (4, 2)), [Endpoint("tcp://", heads)])


@st.composite
def copies(draw):
    """Two pools of one group, and a piece that both have room for."""
    layout, count = GroupLayout("target", 2, 2, 4, 3, "float32"), draw(st.integers(1, 24))
    first = draw(st.integers(0, 3))
    heads = range(first, draw(st.integers(first + 1, 4)))
    caches, slots = [], []
    for _ in range(2):
        held = range(draw(st.integers(0, first)), draw(st.integers(heads.stop, 4)))
        size, start = draw(st.sampled_from([1, 3, 4, 8])), draw(st.integers(0, 7))
        cache = Cache([Group(layout, held)], size, torch.device("cpu"))
        cache.allocate(math.ceil((start + count) / size))
        cache.tensors[0].uniform_()
        table = draw(st.permutations(range(1, cache.blocks + 1)))
        places = [table[at // size] * size + at % size for at in range(start, start + count)]
        caches.append(cache)
        slots.append(np.array(places, np.int32))
    return *caches, Piece(0, heads, *slots)


def copy_on_host(source, target, piece):
    own, other = (cache.heads(0, piece.heads) for cache in (source, target))
    Pool(source, torch_kernels()).copy(own, piece.source_slots, other, piece.target_slots)


def copy_byte_spans(source, target, piece):
    sides = [(0, cache.groups[0], cache.tensors[0].shape) for cache in (source, target)]
    read, written = (cache.tensors[0].view(-1).view(torch.uint8) for cache in (source, target))
    for start, to, length in byte_spans(piece, *sides):
        written[to : to + length] = read[start : start + length]


@pytest.mark.parametrize("copy", [copy_on_host, copy_byte_spans])
@repeatable
@given(copies())
def test_a_copy_by_runs_equals_the_kernel(copy, case):
    source, target, piece = case
    expected = target.tensors[0].clone()
    blocks.copy_slots(
        source.heads(0, piece.heads),
        torch.from_numpy(piece.source_slots),
        expected.narrow(3, piece.heads.start - target.groups[0].heads.start, len(piece.heads)),
        torch.from_numpy(piece.target_slots),
    )
    copy(source, target, piece)
    assert torch.equal(target.tensors[0], expected)


def test_like_pools_need_one_span_for_a_block_of_a_plane():
    group = Group(GroupLayout("target", 32, 2, 8, 128, "bfloat16"), range(8))
    slots, side = np.arange(16, dtype=np.int32), (0, group, group.shape(9, 16))
    spans = byte_spans(Piece(0, range(8), slots + 16, slots + 80), side, side)
    assert spans[:, 2].tolist() == [8 * 16 * 128 * 2] * 64
