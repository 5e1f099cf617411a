"""Batches that are padded as for CUDA graphs, run eagerly on the CPU."""

from dataclasses import replace

import pytest

from baton.engine.execution.batch import Batcher
from baton.engine.execution.graphs import Graphs, bucket_sizes, prompt_bucket_sizes
from baton.engine.execution.pool_size import decode_scratch
from baton.kernels.attention.plan import plan_work
from baton.proto.steps import Span
from tests.engine.support import generate, make_engine, random_prompt, request

# Chunks, prompts as short as a run of drafts, choices, and a prompt that must be scored eagerly.
REQUESTS = [
    request(random_prompt(300, 1), 6),
    request(random_prompt(5, 2), 9, n=3, temperature=1, seed=4),
    request(random_prompt(70, 3), 7, logprobs=2),
    *(request(random_prompt(17 + seed, seed), 3) for seed in range(4, 16)),
    request(random_prompt(40, 16), 4, prompt_logprobs=0),
]


def assert_same_with_padded_prompts(padded, plain):
    runner, buckets = padded.model.runner, []
    launch = runner.launch

    def recording(plan):
        pending = launch(plan)
        buckets.append(runner._batch.bucket)
        return pending

    runner.launch = recording
    for requests in (REQUESTS, [request(random_prompt(3, 17), 3)]):
        pairs = zip(generate(padded, *requests), generate(plain, *requests), strict=True)
        for ours, theirs in pairs:
            assert ours.choices == theirs.choices
            values = [[each.value for each in answer.logprobs] for answer in (ours, theirs)]
            assert values[0] == pytest.approx(values[1], abs=1e-3)
    assert len({each.tokens for each in buckets if each and each.chunks}) > 1
    assert None in buckets


@pytest.fixture
def padded(tiny_model, monkeypatch):
    monkeypatch.setattr(Graphs, "stage", lambda self, function: function)
    engine = make_engine(tiny_model, max_num_batched_tokens=256)
    graphs = engine.model.runner.rank.graphs
    graphs.buckets, graphs.prompt_buckets = bucket_sizes(64), prompt_bucket_sizes(256)
    return engine


def test_padding_changes_no_answer(padded, tiny_model):
    assert_same_with_padded_prompts(padded, make_engine(tiny_model, max_num_batched_tokens=256))


@pytest.mark.parametrize(
    ("counts", "choices", "fits"),
    [
        ([17] * 16, 1, True),
        ([17] * 17, 1, False),
        ([16] * 8, 1, True),
        ([16] * 8 + [1], 1, False),
        ([100], 128, True),
        ([100, 100], 65, False),
        ([2048], 1, True),
        ([2049], 1, False),
    ],
)
def test_a_step_that_outgrows_any_part_of_a_bucket_runs_eagerly(padded, counts, choices, fits):
    rank = padded.model.runner.rank
    rank.graphs.prompt_buckets = prompt_bucket_sizes(8192)
    rank.kernels = replace(rank.kernels, plan_attention=plan_work)  # a GPU's; a CPU has no tiles
    batcher = Batcher(rank, padded.model.runner.state_specs, pads_prompts=True)
    spans = [Span(row, -n, n, n, (0,) * choices, is_prompt=True) for row, n in enumerate(counts)]
    batch = batcher.load(spans)
    assert (batch.bucket is not None) == fits
    ((_, short, tall, _),) = batch.work.values()
    assert short[:, 2].sum() + tall[:, 2].sum() == sum(counts)


def test_the_pool_leaves_room_for_the_splits_of_the_largest_graph(padded):
    runner = padded.model.runner
    batch = Batcher(runner.rank, runner.state_specs).load(runner.rank.idle_decodes(64))
    ((tiling, short, _, _),) = batch.work.values()
    spec = runner.state_specs[0]
    floats = len(short) * spec.num_kv_heads * tiling.short_height * spec.head_dim
    assert decode_scratch(runner.rank, runner.state_specs, 64) == 4 * floats
