import random

import pytest

from baton.engine.scheduling.step_meter import StepMeter, StepSize, step_seconds
from baton.proto.control import Rates
from baton.proto.steps import Span

TRUE = Rates(5e-3, 8e-6, 45e-9, 2e-3, 21e-6, 1e-9, rows=256)


def test_a_step_is_sized_by_its_spans():
    spans = [Span(0, -1, 1, 100), Span(1, -1, 3, 50), Span(2, -9, 10, 30, is_prompt=True)]
    assert StepSize.of(spans) == (2, 150, 10, 250)


def test_noisy_steps_give_the_times_of_others():
    rng, meter = random.Random(0), StepMeter(Rates(rows=256))
    for now in range(600):
        decodes, tokens = rng.randint(1, 100), rng.choice([0, 512, 1024])
        size = StepSize(
            decodes, decodes * rng.randint(500, 4000), tokens, tokens * rng.random() * 8e3
        )
        meter.add(size, step_seconds(TRUE, size) * rng.uniform(0.95, 1.05), now)
    rates = meter.rates(600)
    assert rates.rows == 256
    for size in StepSize(1, 1000), StepSize(200, 400_000), StepSize(0, 0, 8192, 8192 * 4096):
        assert step_seconds(rates, size) == pytest.approx(step_seconds(TRUE, size), rel=0.05)


def test_no_time_is_negative_and_a_kind_of_step_that_never_ran_has_none():
    meter = StepMeter(Rates())
    for decodes, seconds in (1, 0.02), (2, 0.015), (3, 0.01):
        meter.add(StepSize(decodes, 100 * decodes), seconds, 0)
    assert meter.rates(0) == Rates(decode_step=pytest.approx(0.015, rel=1e-3))
