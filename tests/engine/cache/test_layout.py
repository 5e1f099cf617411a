"""How state specs become cache groups, and how groups of very different sizes share one pool."""

import random

import pytest
import torch

from baton.engine.cache.layout import Policy
from baton.engine.cache.memory import make_memory
from baton.engine.execution.state_plan import TARGET, plan_state
from baton.kernels.state.cache import Cache
from baton.models.parallel import Shard
from baton.models.state import KVSpec, LatentSpec, RecurrentSpec, Section
from baton.proto.codec import encode

FULL, LOCAL = KVSpec(32, 8, 128), KVSpec(32, 8, 128, window=1024)
DELTA = RecurrentSpec(
    (Section("conv", 64, range(64), 384), Section("scan", 32, range(32), 128 * 128)), 0
)
MODELS = {
    "26 layers, every sixth full": {TARGET: ([LOCAL] * 5 + [FULL]) * 4 + [LOCAL] * 2},
    "two head sizes": {TARGET: ([KVSpec(32, 16, 256, 1024)] * 5 + [KVSpec(32, 4, 512)]) * 10},
    "a one-layer draft beside windows": {TARGET: [LOCAL] * 32, "draft": [FULL]},
    "a latent beside 50 MB of state": {TARGET: ([DELTA] * 3 + [LatentSpec(576)]) * 8},
    "all at once": {TARGET: [DELTA, DELTA, LOCAL, None, FULL] * 7, "draft": [KVSpec(6, 3, 80)]},
}


def plan(models, shard=None):
    return plan_state(models, shard or Shard(), 16, "bfloat16", "bfloat16")


@pytest.mark.parametrize("case", MODELS)
def test_no_group_is_padded_or_gets_larger_blocks(case):
    pool = plan(MODELS[case]).pool
    assert len(pool.blocks_per_slab) > 1
    for group, count in enumerate(pool.blocks_per_slab):
        assert pool.slots_per_block(group) in (16, 1)
        assert count * pool.block_bytes(group) > 0.97 * pool.slab_bytes
    assert pool.slab_bytes < 256e6  # a card has hundreds


def test_a_draft_joins_the_group_of_full_attention_and_keeps_the_released_layout():
    made = plan({TARGET: [FULL] * 32, "states": [LatentSpec(4096)], "draft": [FULL]})
    assert (made.cache.policies, made.cache.blocks_per_slab) == ((Policy(),), (1,))
    assert [shard.layout.name for shard in made.pool.shards] == ["target", "states", "draft"]
    fields = b"\xa4name\xa6target\xa6layers \xa6planes\x02\xa5heads\x08\xa8head_dim\xcc\x80"
    assert encode(made.pool.shards[0].layout) == b"\x01\x86" + fields + b"\xa5dtype\xa8bfloat16"
    assert made.pool.place(0).strides == torch.empty(32, 2, 1, 8, 16, 128).stride()


@pytest.mark.parametrize("stage", range(3))
def test_blocks_in_different_slabs_or_of_one_group_never_overlap(stage):
    state = RecurrentSpec((Section("a", 3, range(3), 5), Section("b", 2, range(2), 300)), 0)
    specs = [state, KVSpec(2, 1, 8), state, KVSpec(4, 2, 6, 7), LatentSpec(10), state]
    cache = Cache(plan({TARGET: specs}, Shard(0, 1, stage, 3)).pool, torch.device("cpu"))
    cache.allocate(5)
    written = []
    for slab in range(6):
        per_slab = cache.layout.blocks_per_slab[group := slab % 3]
        for index in cache.layout.shards_of(group):
            part = cache.tensors[index][:, :, slab * per_slab : (slab + 1) * per_slab]
            written.append((part, part.normal_().clone()))
    assert all(part.equal(values) for part, values in written)


def test_memory_goes_to_whichever_group_needs_it():
    rng, memory = random.Random(0), make_memory(64, (50, 1))
    small, large = memory.pools
    (blocks, _) = memory.allocate([64 * 50, 0])
    small.publish(blocks, [(b"%d" % block,) for block in blocks])
    assert not memory.fits([0, 1])
    small.release(blocks)

    # Long use with scattered lifetimes must not leave a block of the small kind in every slab.
    held = []
    for turn in range(3000):
        held += (new := memory.allocate([5, 0])[0])
        small.publish(new, [(b"new %d %d" % (turn, at),) for at in range(5)])
        while len(held) > 500:
            small.release([held.pop(rng.randrange(len(held)))])
        assert memory.fits([0, 4])
    small.release(held)
    assert len(memory.allocate([0, 64])[1]) == large.num_held == 64
    assert (small.num_held, small.clear()) == (0, [])
