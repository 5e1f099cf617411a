"""How prompts share a step with the sequences that decode."""

import math
from collections import Counter

import pytest

from baton.engine.cache.layout import CacheLayout
from baton.engine.cache.manager import CacheManager
from baton.engine.scheduling.budget import Budget, Chunker, GapLimit
from baton.engine.scheduling.queues import RequestQueues
from baton.engine.scheduling.sequence import Sequence
from baton.engine.scheduling.step_meter import StepSize, step_seconds
from baton.proto.control import Rates
from baton.proto.sampling import SamplingParams

BUDGET = Budget(tokens=8192, samples=512, tokens_beside_decodes=1024, attention_parity=20_000)


def steps(lengths, decodes, priorities=None, shared=(), limit=None, role="both", **more):
    """For each step until all prompts are read, their tokens in it by their index."""
    queues = RequestQueues(CacheManager(CacheLayout(16), 10_000), 128)
    for job, length in enumerate(lengths):
        params = SamplingParams(max_tokens=1, priority=priorities[job] if priorities else 0)
        tokens = [*shared, *[job] * length]
        fields = {"tokens": tokens, "prompt_length": len(tokens), "hash_root": b"root"} | more
        queues.add(
            Sequence(job=job, choice=0, params=params, stop_ids=(), queue_order=job, **fields)
        )
        if shared and not job:  # the first one has left the shared tokens in the cache
            ((first,), _) = queues.admit(1)
            queues.publish(first, len(shared))
            queues.finish(first)
    chunker = Chunker(queues, BUDGET)
    chunker.turned_to_prefill = role == "prefill"
    while True:
        queues.admit(BUDGET.tokens - sum(seq.prompt_left for seq in queues.running))
        if not (chunks := list(chunker.cut(decodes, limit))):
            return
        for seq, count in chunks:
            seq.num_computed_tokens += count
        yield {seq.job: count for seq, count in chunks}


def test_with_no_decodes_prompts_fill_the_budget_in_order():
    assert list(steps([8000, 100, 300], 0)) == [{0: 8000, 1: 100, 2: 92}, {2: 208}]


@pytest.mark.parametrize(
    ("prompts", "decodes", "tokens"),
    [
        (2, 20, 512),
        (16, 20, 512),
        (17, 20, 1024),
        (2, 64, 1280),
        (2, 256, 2048),
        (32, 20, 1024),
        (35, 20, 1280),
        (50, 20, 3072),
        (99, 20, 8192),
        (50, 64, 6400),
        (30, 200, 5376),
    ],
)
def test_steps_grow_with_the_batch_and_the_backlog(prompts, decodes, tokens):
    assert decodes + sum(next(steps([1000] * prompts, decodes)).values()) == tokens


def test_one_long_prompt_is_no_queue():
    assert 20 + next(steps([100_000], 20))[0] == 512


@pytest.mark.parametrize(("seconds", "tokens"), [(0.1, 1024), (0.001, 512), (math.inf, 512)])
def test_only_a_gap_that_can_be_kept_takes_the_place_of_light_steps(seconds, tokens):
    limit = GapLimit(seconds, Rates(5e-3, 2e-6, 45e-9, 2e-3, 21e-6, 1.1e-9), 20, 10_000)
    assert 20 + next(steps([8000], 20, limit=limit))[0] == tokens


@pytest.mark.parametrize(
    ("role", "hands_over", "seconds", "tokens"),
    [
        ("prefill", True, math.inf, 4096),
        ("prefill", True, 0.009, 4096),
        ("prefill", True, 0.03, 896),  # the whole tiles within the gap
        ("prefill", False, math.inf, 512),
        ("both", True, math.inf, 512),
    ],
)
def test_answers_left_on_a_prefill_worker_keep_their_gap_only_if_that_is_cheap(
    role, hands_over, seconds, tokens
):
    limit = GapLimit(seconds, Rates(5e-3, 2e-6, 45e-9, 2e-3, 21e-6, 1.1e-9), 20, 10_000)
    step = next(steps([8000], 20, limit=limit, role=role, hands_over=hands_over))
    assert 20 + step[0] == tokens


def test_a_prompt_that_fits_a_step_is_not_cut_at_a_tile():
    assert list(steps([520], 20)) == [{0: 520}]


def test_prompts_that_will_hit_the_cache_are_no_backlog():
    sizes = [20 + sum(step.values()) for step in steps([900] * 25, 20, shared=[999] * 12_000)]
    assert max(sizes) <= 1024


def test_steps_stay_long_until_the_backlog_is_gone():
    *sizes, _ = (20 + sum(step.values()) for step in steps([400] * 102, 20))
    assert len(sizes) == 20
    assert all(abs(size - 2048) <= 64 for size in sizes)


def test_chunks_shrink_as_attention_grows_and_end_on_whole_tiles():
    *counts, _ = (70 + sum(step.values()) for step in steps([20_000, 2000], 70) if 0 in step)
    assert counts == sorted(counts, reverse=True)
    assert (counts[0], counts[-1], {count % 128 for count in counts}) == (1280, 640, {0})


def test_short_prompts_overtake_a_long_one_in_every_other_step():
    leaders = [next(iter(step)) for step in steps([7000, 1004, 1004, 1004], 70)]
    assert leaders[:8] == [1, 0, 2, 0, 3, 0, 0, 0]


def test_light_steps_let_only_so_many_tokens_overtake():
    leaders = [next(iter(step)) for step in steps([5000, *[520] * 4], 20)]
    assert leaders[:4] == [1, 0, 2, 0]
    assert leaders[4:] == sorted(leaders[4:])


def test_more_urgent_prompts_overtake_without_bound():
    leaders = [next(iter(step)) for step in steps([5000, *[520] * 4], 20, [100, 0, 0, 0, 0])]
    assert leaders[:8] == [1, 0, 2, 0, 3, 0, 4, 0]


def test_steps_are_light_again_deep_in_a_prompt_where_the_gap_cannot_be_kept():
    limit = GapLimit(0.012, Rates(5e-3, 2e-6, 45e-9, 2e-3, 21e-6, 1.1e-9), 20, 10_000)
    assert max(step[0] for step in steps([100_000], 20, limit=limit)) <= 512
    *_, deep, _ = steps([100_000], 20, limit=limit)
    assert deep == list(steps([100_000], 20))[-2]


def test_no_prompt_overtakes_a_more_urgent_one():
    leaders = [next(iter(step)) for step in steps([3000, 3000, 100], 20, [0, -1, 0])]
    assert leaders == sorted(leaders)


@pytest.mark.parametrize("decodes", [1, 60, 127])
@pytest.mark.parametrize("gap_ms", [15, 17, 22, 30, 45])
def test_no_step_is_planned_beyond_a_gap_that_a_tile_keeps(decodes, gap_ms):
    rates, done = Rates(5e-3, 2e-6, 45e-9, 2e-3, 21e-6, 1.1e-9), Counter()
    limit, lengths = GapLimit(gap_ms / 1000, rates, decodes, 500 * decodes), [20_000, 90, 700] * 3
    for step in steps(lengths, decodes, limit=limit):
        pairs = sum(count * (done[job] + count / 2) for job, count in step.items())
        size = StepSize(decodes, limit.keys, sum(step.values()), pairs)
        assert step_seconds(rates, size) <= limit.seconds
        done.update(step)
        assert size.prompt_tokens >= 64 or any(done[job] == lengths[job] for job in step)
    assert [done[job] for job in range(9)] == lengths
