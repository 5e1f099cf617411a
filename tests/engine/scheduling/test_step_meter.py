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
    assert meter.rates(0) == Rates(decode_step=pytest.approx(0.015, abs=0.003))


def trials_at(factor):
    sizes = [StepSize(1, 129), StepSize(8, 1032), StepSize(1, 3073), StepSize(0, 0, 128, 8192)]
    sizes += [StepSize(0, 0, 1024, 1024 * position) for position in (64, 512, 2560)]
    return [(size, factor * step_seconds(TRUE, size)) for size in sizes]


def test_trials_give_the_times_at_once_and_a_slow_first_use_does_not_count():
    rates = StepMeter(Rates(), trials_at(30) + trials_at(1)).rates(0)
    for size in StepSize(40, 80_000), StepSize(20, 50_000, 512, 512 * 4000):
        assert step_seconds(rates, size) == pytest.approx(step_seconds(TRUE, size), rel=0.02)
    assert rates.least_prompt_step == step_seconds(TRUE, StepSize(0, 0, 128, 8192))


@pytest.mark.parametrize("factor", [0.5, 2])
def test_three_seconds_of_noisy_steps_outweigh_wrong_trials(factor):
    rng, meter = random.Random(0), StepMeter(Rates(), trials_at(factor))
    sizes = [StepSize(8, 16_000), StepSize(8, 16_000, 512, 512 * 2000), StepSize(4, 99, 256, 8192)]
    for now, size in enumerate(sizes * 20):
        meter.rates(now / 20)
        meter.add(size, step_seconds(TRUE, size) * rng.uniform(0.7, 1.3), now / 20)
    rates = meter.rates(4)
    for size in sizes:
        assert step_seconds(rates, size) == pytest.approx(step_seconds(TRUE, size), rel=0.12)
    assert rates.least_prompt_step <= step_seconds(TRUE, sizes[-1])


def test_long_steps_do_not_spoil_the_times_of_short_ones():
    meter, steps = StepMeter(Rates()), {128: 0.01, 256: 0.012, 4096: 0.06, 8192: 0.2}
    for now, tokens in enumerate([*steps] * 20):
        meter.add(StepSize(prompt_tokens=tokens), steps[tokens], now)
        rates = meter.rates(now)
    assert step_seconds(rates, StepSize(prompt_tokens=128)) == pytest.approx(0.01, rel=0.1)
