import math
import subprocess
import sys

import pytest

from baton.services.common import cores


class Clock:
    """Stands in for `time`. Only `sleep` moves it."""

    now = 1000.0

    def time(self):
        return self.now

    monotonic = time

    def sleep(self, seconds):
        self.now += max(seconds, 1e-9)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(cores, "time", found := Clock())
    return found


@pytest.fixture
def shares(tmp_path):
    return cores.make_core_shares(tmp_path / "cores", 2, 2)


def pause(
    clock, share, seconds=0.02, prompts=0, decodes=1, max_gap=math.inf, may_wait=lambda: True
):
    with share.step(prompts):
        clock.sleep(seconds)
    before = clock.now
    share.give_way(decodes, max_gap, may_wait)
    return pytest.approx(clock.now - before, abs=1e-6)


def test_a_worker_uses_the_cores_of_those_that_are_idle(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "_BETWEEN_STEPS_SECONDS", 0)
    shares = cores.make_core_shares(tmp_path / "cores", 3, 8)
    one, two, three = map(cores.CoreShare, shares, (2, 3, 3))
    with one.step() as alone, two.step() as beside_one, three.step() as beside_two:
        assert (alone, beside_one, beside_two) == (8, 4, 3)
    killed_in_a_step = one.step()
    killed_in_a_step.__enter__()
    cores.CoreShare(shares[0], 2)
    with two.step() as threads:
        assert threads == 8


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({}, 0.06),  # half of the cores for a quarter of the time is one share in eight
        ({"decodes": 7}, 0),
        ({"decodes": 20}, 0),
        ({"prompts": 1}, 0),
        ({"seconds": 2}, 0.1),
        ({"max_gap": 0.05}, 0.01),
        ({"max_gap": 0.02}, 0),
        ({"may_wait": lambda: False}, 0),
    ],
)
def test_decodes_give_way_to_more_prompts_that_hold_all_cores(clock, shares, step, expected):
    prefill, decode = (cores.CoreShare(share, 1) for share in shares)
    with prefill.step(7):
        assert pause(clock, decode, **step) == expected
    assert pause(clock, decode, **step) == 0


def test_no_pause_leaves_a_core_idle(clock, shares):
    prefill, decode = (cores.CoreShare(share, 1) for share in shares)
    pause(clock, decode)
    with prefill.step(7) as threads:
        assert (threads, pause(clock, decode)) == (1, 0)


def test_a_pause_ends_with_the_prompts(clock, shares):
    prefill, decode = (cores.CoreShare(share, 1) for share in shares)
    killed_in_a_step = prefill.step(7)
    killed_in_a_step.__enter__()
    assert pause(clock, decode, may_wait=lambda: cores.CoreShare(shares[0], 1)) == 0.005


def test_a_worker_that_died_in_a_step_holds_no_cores(clock, shares):
    dies = "import os, sys; from baton.services.common.cores import CoreShare\n"
    dies += "with CoreShare(sys.argv[1], 1).step(7): os._exit(0)"
    subprocess.run([sys.executable, "-c", dies, shares[0]], check=True)
    decode = cores.CoreShare(shares[1], 1)
    assert pause(clock, decode) == 0
    with decode.step() as threads:
        assert threads == 2
