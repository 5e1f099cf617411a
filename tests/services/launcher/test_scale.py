"""`baton scale`."""

import contextlib
import json
import os
import signal
import socket
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from baton.engine.config import EngineConfig
from baton.proto.errors import SetupError
from baton.services.common.settings import GatewaySettings, WorkerSettings
from baton.services.launcher import control, scaler
from baton.services.launcher.plan import WorkerPlan, deal_cards
from baton.services.launcher.scaler import Room, Scaler
from baton.services.launcher.supervisor import Child, Supervisor
from tests.services.launcher.launcher import Launcher
from tests.support.cluster import wait_for
from tests.support.scripted import baton

URL = "http://127.0.0.1:8123"  # it only names a file: nothing listens there, and nothing connects
WORKER = 'trap "echo stop $0 >>events; exit" TERM; echo start $0 >>events; touch $0.beat'


@pytest.fixture(autouse=True)
def state(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state" / "baton"


@pytest.fixture
def launcher(monkeypatch, tmp_path, tmp_path_factory):
    """Runs `client` against a scaler whose workers are shells. Returns what they did, in order."""
    monkeypatch.setattr(scaler, "JOIN_SECONDS", 0)
    monkeypatch.setattr("baton.scale.LOAD_SECONDS", 10)
    monkeypatch.chdir(tmp_path)

    def run(client, roles, cards=0, broken=None, **room):
        templates = {
            role: WorkerPlan(role, WorkerSettings(), EngineConfig())
            for role in ("prefill", "decode", "both", "encode")
        }

        def start(name, plan):
            script = f"{WORKER}; while sleep 0.05; do :; done"
            script = "echo error: no memory; exit 1" if plan.role == broken else script
            label = f"{name}@{plan.engine.gpus}" if cards else name
            child = Child(name, ["/bin/sh", "-c", script, label], {"PATH": "/usr/bin:/bin"})
            child.heartbeat = Path(f"{label}.beat")
            return supervisor.start(child)

        folder = tmp_path_factory.mktemp("up")
        with (
            Supervisor() as supervisor,
            ThreadPoolExecutor(1) as pool,
            control.listen(str(folder), "127.0.0.1", 8123) as listener,
        ):
            plans = deal_cards([templates[role] for role in roles], cards)
            workers = {
                start(f"{plan.role}-{roles[:n].count(plan.role)}", plan): plan
                for n, plan in enumerate(plans)
            }
            wait_for(lambda: all(child.has_loaded for child in workers))
            Path("events").write_text("")
            scaling = Scaler(
                listener, supervisor, Room(templates, cards, 2, **room), workers, start
            )
            done = pool.submit(client)
            done.add_done_callback(lambda _: os.kill(os.getpid(), signal.SIGTERM))
            supervisor.keep_alive(workers, poll=scaling.poll)
            events = Path("events").read_text().splitlines()
        done.result()
        return events

    return run


def scale(flags=""):
    return baton("scale", URL, *flags.split()).stdout.strip()


def test_new_workers_serve_before_old_ones_leave_unless_they_need_their_cards(launcher):
    def client():
        assert scale() == "--prefill 1 --decode 2"
        assert scale("--prefill 2 --decode 1") == "--prefill 2 --decode 1"
        assert scale("--prefill 1 --decode 3") == "--prefill 1 --decode 3"

    events = launcher(client, ["prefill", "decode", "decode"], cards=4)
    assert events[:3] == ["start prefill-1@3", "stop decode-1@2", "stop prefill-1@3"]
    assert sorted(events[3:]) == ["start decode-2@2", "start decode-3@3"]


@pytest.mark.parametrize(
    ("cards", "refusals"),
    [
        (0, {"--both 0": "needs a worker", "--both -1": "from 0 to", "--both 9": "at most 8 CPU"}),
        (0, {"--both 0 --prefill 1": "--min-decode 1"}),
        (1, {"--both 2": "0 of 1 are free", "--both 0 --decode 1": "in two steps"}),
    ],
)
def test_what_cannot_be_done_changes_nothing(launcher, cards, refusals):
    def client():
        for flags, cause in refusals.items():
            with pytest.raises(SetupError, match=cause):
                scale(flags)

    assert launcher(client, ["both"], cards, gateway=GatewaySettings(min_decode=1)) == []


def test_a_worker_that_cannot_start_is_reported_and_the_old_ones_stay(launcher):
    def client():
        with pytest.raises(SetupError, match="decode-0 exited with status 1: no memory"):
            scale("--both 0 --decode 1")
        assert scale() == "--both 1"

    assert launcher(client, ["both"], broken="decode") == []


def test_a_request_that_cannot_be_read_is_refused(launcher, state):
    def client():
        (pointer,) = state.glob("launcher-*")
        for line in (b"{", b'{"gateway": 1}', b'{"both": "many"}', b"\xff"):
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(pointer.read_text().strip())
                connection.sendall(line)
                assert "cannot be read" in json.loads(connection.recv(4096))["error"]

    assert launcher(client, ["both"]) == []


def test_only_a_running_launcher_of_ones_own_is_found(state, tmp_path_factory, monkeypatch):
    with control.listen(str(tmp_path_factory.mktemp("up")), "127.0.0.1", 8123):
        (pointer,) = state.glob("launcher-*")
        text = pointer.read_text()
        with monkeypatch.context() as other_user:
            other_user.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("other")))
            with pytest.raises(SetupError, match="you have no"):
                scale("--both 2")
    pointer.write_text(text)  # as a launcher that is killed leaves it
    with pytest.raises(SetupError, match="you have no"):
        scale("--both 2")


@contextlib.contextmanager
def steady_requests(url):
    done, lengths = threading.Event(), []

    def client():
        body = {"prompt": "Hello", "max_tokens": 200, "ignore_eos": True}
        while not done.is_set():
            reply = httpx.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False)
            lengths.append(reply.raise_for_status().json()["usage"]["completion_tokens"])

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(client) for _ in range(2)]
        try:
            yield
        finally:
            done.set()
    assert [future.result() for future in futures] == [None, None]
    assert set(lengths) == {200}


@pytest.mark.slow
def test_a_real_cluster_grows_and_shrinks_under_load_for_its_owner_alone(
    tiny_model, tmp_path, state
):
    with Launcher(tmp_path, tiny_model, "--both", 1) as up:
        url = up.wait_ready()

        def ready_roles():
            rows = httpx.get(f"{url}/admin/workers", trust_env=False).json()["workers"]
            return sorted(row["role"] for row in rows if row["state"] == "ready")

        old = up.child("both-0")
        with steady_requests(url):
            result = baton("scale", url, "--both", 0, "--prefill", 1, "--decode", 1)
            assert result.stdout == "--prefill 1 --decode 1\n"
            assert (ready_roles(), old.is_running()) == (["decode", "prefill"], False)
            baton("scale", url, "--prefill", 0)
            assert ready_roles() == ["decode"]

        (pointer,) = state.glob("launcher-*")
        path = Path(pointer.read_text().strip())
        modes = [stat.S_IMODE(each.stat().st_mode) for each in (pointer, path, path.parent)]
        assert modes == [0o600, 0o600, 0o700]
        if os.getuid() == 0:  # only root can be another user
            assert subprocess.run(["test", "-w", path], user=65534, cwd="/").returncode == 1

        up.process.send_signal(signal.SIGINT)
        assert up.wait_gone() == 0
        assert not pointer.exists()
        assert "restarting" not in up.log()
