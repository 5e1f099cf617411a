"""A worker's own judgement of stalls, drains and pauses, on a made-up clock."""

import time

import pytest

from baton.proto.control import Load
from baton.services.worker.health import Health


@pytest.fixture
def wait(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


@pytest.mark.parametrize(("rate", "limit"), [(0, 30), (10_000, 30), (100, 50)])
def test_an_engine_has_stalled_after_ten_of_its_longest_steps_or_30_s(wait, rate, limit):
    health = Health("w", "both", step_tokens=500, drain_timeout=5)
    health.update(Load(prefill_rate=rate), busy=True)
    wait(limit - 1)
    assert health.status().state == "ready"
    wait(2)
    assert health.status().state == "stalled"


@pytest.mark.parametrize(("busy_for", "ends_after"), [(0, 2), (2, 4), (60, 6)])
def test_a_drain_ends_when_it_is_quiet_or_the_time_is_over(wait, busy_for, ends_after):
    health, seconds = Health("w", "both", step_tokens=500, drain_timeout=5), 0
    health.drain()
    while not health.drained:
        assert health.status().state == "draining"
        wait(1)
        seconds += 1
        health.update(Load(), busy=seconds <= busy_for)
    assert seconds == ends_after


def test_a_pause_of_the_whole_process_is_no_stall(wait):
    health = Health("w", "both", step_tokens=500, drain_timeout=5)
    health.beat()
    wait(600)
    for _ in range(30):
        assert health.status().state == "ready"
        health.beat()
        wait(1)
    wait(1)
    assert health.status().state == "stalled"


def test_a_slow_first_step_is_no_stall():
    health = Health("a", "prefill", 512, 30, guessed_rate=12.5)
    health.updated = health._woke = health.updated - 100
    assert health.status().state == "ready"
    health.updated = health._woke = health.updated - 400
    assert health.status().state == "stalled"
