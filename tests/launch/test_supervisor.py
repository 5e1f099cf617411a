import logging
import signal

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


def test_restarts_are_bounded_and_a_clean_exit_gets_none(caplog):
    children = [shell("failing", "echo error: no memory; exit 3"), shell("drained", "exit 0")]
    with Supervisor() as running:
        for child in children:
            running.start(child)
        with pytest.raises(SetupError, match="failing exited with status 3: no memory; nothing is"):
            running.keep_alive(children)
    assert (caplog.text.count("started failing"), caplog.text.count("started drained")) == (3, 1)


def test_a_long_life_earns_new_restarts(monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "STABLE_SECONDS", 0)
    with Supervisor() as running:
        child = running.start(shell("worker", "echo >>lives; test $(wc -l <lives) -eq 4"))
        with pytest.raises(SetupError, match="worker has stopped"):
            running.keep_alive([child])
    assert caplog.text.count("started worker") == 4


def test_a_child_that_will_not_stop_is_killed(tmp_path):
    with Supervisor() as running:
        child = running.start(shell("deaf", "trap '' TERM; touch deaf; exec sleep 60"))
        wait_for((tmp_path / "deaf").exists)
    assert child.process.returncode == -signal.SIGKILL
