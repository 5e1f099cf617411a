import contextlib
import logging
import signal

import psutil
import pytest

from baton.proto.errors import SetupError
from baton.services.launcher import supervisor
from baton.services.launcher.supervisor import Child, Supervisor
from tests.support.cluster import wait_for


@pytest.fixture(autouse=True)
def _impatient(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(supervisor, "RESTART_DELAYS", (0, 0))
    monkeypatch.setattr(supervisor, "STOP_SECONDS", 0.2)
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "baton")


def shell(name, script):
    return Child(name, ["/bin/sh", "-c", script], {"PATH": "/usr/bin:/bin"})


def test_restarts_are_bounded(caplog):
    with Supervisor() as running:
        child = running.start(shell("failing", "echo error: no memory; exit 3"))
        with pytest.raises(SetupError, match="failing exited with status 3: no memory; nothing is"):
            running.keep_alive([child])
    assert caplog.text.count("started failing") == 3


@pytest.mark.parametrize(("status", "stable_seconds"), [(0, 600), (1, 0)])
def test_a_drain_or_a_long_life_uses_no_restart(monkeypatch, caplog, status, stable_seconds):
    monkeypatch.setattr(supervisor, "RESTART_DELAYS", (0,))
    monkeypatch.setattr(supervisor, "STABLE_SECONDS", stable_seconds)
    script = f"echo >>lives; test $(wc -l <lives) -eq 3 && kill $PPID; exit {status}"
    with Supervisor() as running:
        running.keep_alive([running.start(shell("worker", script))])
    assert caplog.text.count("started worker") == 3


@pytest.mark.parametrize("name", ["INT", "TERM"])
def test_only_sigterm_waits_for_a_drain(name):
    traps = "trap 'exit 7' INT; trap 'sleep 0.5; exit 8' TERM"
    script = f"{traps}; kill -s {name} $PPID; while :; do sleep 0.02; done"
    with Supervisor(drain_seconds=30) as running:
        running.keep_alive([child := running.start(shell("worker", script))])
    assert child.process.returncode == {"INT": 7, "TERM": 8}[name]


def test_a_child_that_will_not_stop_is_killed(tmp_path):
    with Supervisor() as running:
        child = running.start(shell("deaf", "trap '' TERM; touch deaf; exec sleep 60"))
        wait_for((tmp_path / "deaf").exists)
    assert child.process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("on_term", ["sleep 0.5; echo drained >>log; exit", ""])
def test_workers_end_before_their_dead_holder_starts_again(tmp_path, on_term):
    """That is when another must start. With an empty trap, the worker has to be killed."""
    first_life = f"trap '{on_term}' TERM; touch began; while :; do sleep 0.01; done"
    worker = shell("worker", f"test -e began && exec sleep 60; {first_life}")
    second_life = "echo holder >>log; kill $PPID; exec sleep 60"
    first_life = "touch held; until test -e began; do sleep 0.01; done; exit 1"
    holder = shell("holder", f"if test -e held; then {second_life}; else {first_life}; fi")
    dies_later = "until test -e began; do sleep 0.01; done; sleep 0.5; echo other >>log; exit 1"
    other = shell("other", f"test -e log && exec sleep 60; {dies_later}")
    with Supervisor(drain_seconds=30 if on_term else 0) as running:
        worker.needs = other.needs = running.start(holder)
        running.keep_alive([running.start(worker), running.start(other)], [holder])
    order = (tmp_path / "log").read_text().split()
    assert order == ["other", *["drained"] * bool(on_term), "holder"]
    assert holder.process.returncode == -signal.SIGKILL  # it was not asked: workers stop first


@pytest.mark.parametrize(
    "first_life",
    [
        pytest.param("touch beat; wait", id="silent"),
        pytest.param("kill -s STOP $$", id="stopped-while-loading"),
    ],
)
def test_a_frozen_child_is_restarted_and_its_ranks_end(monkeypatch, caplog, tmp_path, first_life):
    monkeypatch.setattr(supervisor, "FROZEN_SECONDS", 0.3)
    second_life = "sleep 1; kill $PPID; exec sleep 60"  # it loads for longer than that
    script = f"if test -e rank; then {second_life}; fi; sleep 60 & echo $! >rank; {first_life}"
    child = shell("worker", script)
    child.heartbeat = tmp_path / "beat"
    with Supervisor() as running:
        running.keep_alive([running.start(child)])
        with contextlib.suppress(psutil.NoSuchProcess):
            rank = psutil.Process(int((tmp_path / "rank").read_text()))
            assert rank.status() == psutil.STATUS_ZOMBIE
    assert caplog.text.count("started worker") == 2
    assert "worker was killed, having been frozen for 0.3 s" in caplog.text
