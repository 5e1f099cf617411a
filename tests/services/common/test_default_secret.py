"""Services on loopback that are given no cluster secret share one for each user."""

import os
import stat
import subprocess
import sys

import pytest

from baton.proto.errors import SetupError
from baton.services.common.settings import ClusterSettings
from tests.services.worker.support import address_of
from tests.support.cluster import Cluster, clean_environment


@pytest.fixture
def home(monkeypatch, tmp_path):
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def test_it_is_made_on_first_use_and_only_its_owner_can_read_it(home):
    assert ClusterSettings().secret(create=False) is None
    assert not os.listdir(home)
    secret, path = ClusterSettings().secret(), home / ".local/state/baton/cluster.secret"
    assert path.read_text().strip() == secret == ClusterSettings().secret(create=False)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_flags_replace_it_and_it_does_not_count_beyond_loopback(home):
    assert ClusterSettings(insecure=True).secret() is None
    assert ClusterSettings(cluster_secret="s" * 16, insecure=True).secret() == "s" * 16
    assert not os.listdir(home)
    assert ClusterSettings().secret()
    assert ClusterSettings(insecure=True).secret() is None
    with pytest.raises(SetupError, match="beyond loopback"):
        ClusterSettings().check_listening("192.0.2.7")


def test_a_home_that_cannot_be_written_stops_the_start(home):
    (home / ".local").touch()  # permissions would not stop root
    with pytest.raises(SetupError, match=rf"{home}.*XDG_STATE_HOME.*BATON_CLUSTER_SECRET"):
        ClusterSettings().check_listening("127.0.0.1")


def test_an_emptied_file_opens_nothing(home):
    (folder := home / ".local/state/baton").mkdir(parents=True)
    (folder / "cluster.secret").touch()
    with pytest.raises(SetupError, match=r"cluster\.secret is too short"):
        ClusterSettings().secret()


def run(module, *words, **variables):
    command = [sys.executable, "-m", module, *words]
    env = clean_environment(**variables)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def test_a_worker_answers_its_own_user_and_no_other(tiny_model, tmp_path):
    with Cluster(tiny_model) as cluster:
        worker = cluster.add_worker("both")
        cluster.wait_ready()
        probe = "baton.services.probe", address_of(worker)
        assert run(*probe).returncode == 0
        assert "is not ready" in run(*probe, XDG_STATE_HOME=str(tmp_path)).stderr
        assert "is not ready" in run(*probe, BATON_INSECURE="true").stderr
        assert not os.listdir(tmp_path)
        doctor = run("baton", "doctor", "--redis-url", cluster.redis_url)
        assert (doctor.returncode, "this user's" in doctor.stdout) == (0, True), doctor.stdout
