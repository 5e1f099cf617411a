"""The marks by which a GPU's early layers leave. Here a copy of the pool stands for each event."""

import pytest
import torch

from baton.kernels.state import progress
from baton.kernels.state.pool_layout import StateShard
from baton.proto.control import Generate
from baton.proto.kv import StateLayout
from baton.proto.steps import Move, Moves
from tests.engine.support import generate, make_engine, random_prompt, request


@pytest.fixture
def engine(deep_model, monkeypatch):
    engine = make_engine(deep_model, num_blocks=20, max_model_len=200, host_cache_gb=0.001)
    cache = engine.model.runner.rank.cache
    with torch.inference_mode():
        cache["target"].zero_()
    monkeypatch.setattr(cache.progress, "_on_gpu", True)
    monkeypatch.setattr(progress, "_recorded_event", cache["target"].clone)
    return engine


def marks_that_hold(engine):
    """The layers of the marks, which must each have seen all writes below its layer."""
    cache = engine.model.runner.rank.cache
    milestones = cache.progress.milestones()
    layers = [milestone.layers and milestone.layers[0] for milestone in milestones]
    for layer, (_, pool) in zip(layers, milestones, strict=True):
        assert pool[:layer].equal(cache["target"][:layer])
    return layers


def test_the_marks_of_an_earlier_step_do_not_vouch_for_a_later_one(engine):
    for job in range(2):
        asked = Generate(job=job, **request(random_prompt(40, job), 3))
        engine.submit(engine.sequence_for(asked))
        while engine.step() is not None:
            assert len(marks_that_hold(engine)) > 1


def test_no_mark_vouches_for_blocks_that_came_back_from_the_host(engine):
    generate(engine, request(random_prompt(40, 0), 1))
    engine.model.runner.move(Moves([Move(True, 0, 1, 0), Move(False, 0, 0, 19)]))
    assert marks_that_hold(engine) == [None]


def test_a_later_stage_marks_the_models_layers_and_not_its_own_count(monkeypatch):
    monkeypatch.setattr(progress, "_recorded_event", object)
    layout = StateLayout("target", 32, 2, 1, 8, "float32")
    shard = StateShard(layout, range(1), range(16, 32), tuple(range(16, 32)))
    stage = progress.Progress([shard], torch.device("cuda"))
    for layer in range(16, 32):
        stage.note_written(layer)
    assert [each.layers for each in stage.milestones()] == [(20,), (24,), (28,), (31,), (32,), None]
