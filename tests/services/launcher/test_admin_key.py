"""The admin key that `baton up` makes when it has only an API key."""

import signal
import stat
from pathlib import Path

import httpx
import pytest

from baton.proto.errors import SetupError
from tests.services.launcher.launcher import Launcher
from tests.support.cluster import clean_environment
from tests.support.scripted import baton


@pytest.fixture(autouse=True)
def state(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def test_baton_status_finds_it_and_nobody_else_gets_in(tiny_model, tmp_path):
    env = clean_environment(VLLM_API_KEY="user-key")
    with Launcher(tmp_path, tiny_model, "--both", 1, env=env) as up:
        url = up.wait_ready()

        def status(path, key):
            return httpx.get(url + path, headers={"X-Api-Key": key}, trust_env=False).status_code

        assert [status("/v1/models", key) for key in ("", "user-key")] == [401, 200]
        assert [status("/admin/workers", key) for key in ("", "user-key")] == [401, 401]
        path = Path(up.wait_for_log(r"admin key is in (\S+)")[1])
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert status("/admin/workers", key := path.read_text().strip()) == 200
        assert key not in up.log()
        for address in (url, url.replace("http://127.0.0.1", "localhost") + "/v1"):
            assert baton("status", address).exit_code == 0
        with pytest.raises(SetupError, match="401"):
            baton("status", url, "--admin-key", "wrong")

        up.process.send_signal(signal.SIGINT)
        assert up.wait_gone() == 0
        assert not path.exists()


def test_it_goes_only_to_the_server_that_it_was_made_for():
    from baton.services.common.admin_key import find_admin_key, new_admin_key

    with new_admin_key("0.0.0.0", 8123) as (key, path):
        assert find_admin_key("http://localhost:8123/llm") == ("http://127.0.0.1:8123/llm", key)
        for other in ("http://127.0.0.1:8124", "http://127.0.0.2:8123", "http://[::1]:8123"):
            assert find_admin_key(other) == (other, None)
    path.write_text(key)  # as a launcher that is killed leaves it
    assert find_admin_key("http://127.0.0.1:8123")[1] is None
