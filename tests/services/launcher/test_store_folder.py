"""What clients have stored outlasts `baton up`."""

import os
import signal

import openai
import pytest
import redis

from baton.services.common.processes import free_port
from baton.services.common.settings import GatewaySettings
from baton.services.launcher.local_redis import installed_server
from baton.services.launcher.store_folder import store_folder
from tests.services.launcher.launcher import Launcher
from tests.support.cluster import clean_environment

pytestmark = pytest.mark.skipif(not installed_server(), reason="needs redis-server on PATH")
TEXT = b"Words that only their owner may read"


def test_only_one_launcher_has_a_ports_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for settings in ({"port": 0}, {"response_store_mb": 0, "file_store_mb": 0}):
        with store_folder(GatewaySettings(**settings)) as folder:
            assert (folder, os.listdir(tmp_path)) == (None, [])
    with store_folder(GatewaySettings()) as first, store_folder(GatewaySettings()) as second:
        assert (first.stat().st_mode & 0o777, second) == (0o700, None)
    assert "will be lost when Baton stops: another `baton up`" in caplog.text
    with store_folder(GatewaySettings()) as again:
        assert again == first


@pytest.mark.slow
def test_files_and_responses_outlast_a_restart(tiny_model, tmp_path):
    port = free_port()
    env = clean_environment(BATON_PORT=str(port), XDG_STATE_HOME=str(tmp_path))
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    snapshot, adapters = tmp_path / f"baton/store-{port}/dump.rdb", "baton:1:adapters:1:old"

    def store_of(up):
        return redis.Redis.from_url(up.child("gateway-0").environ()["BATON_REDIS_URL"], protocol=2)

    with Launcher(tmp_path, tiny_model, "--both", 1, env=env) as up:
        up.wait_ready()
        file = client.files.create(file=("in.jsonl", TEXT), purpose="batch")
        response = client.responses.create(model="", input="Hello", max_output_tokens=3)
        store_of(up).hset(adapters, "table", "{}")
        os.killpg(up.process.pid, signal.SIGINT)
        assert up.wait_gone() == 0
    assert TEXT not in snapshot.read_bytes()

    with Launcher(tmp_path, tiny_model, "--both", 1, env=env) as up:
        up.wait_ready()
        assert client.files.content(file.id).content == TEXT
        assert client.responses.retrieve(response.id).output == response.output
        more = {"input": "More", "max_output_tokens": 3, "previous_response_id": response.id}
        assert client.responses.create(model="", **more).usage.output_tokens
        assert not store_of(up).exists(adapters)
        up.process.terminate()
        assert up.wait_gone() == 0

    snapshot.write_bytes(damaged := snapshot.read_bytes()[:-20])
    with Launcher(tmp_path, tiny_model, "--both", 1, env=env) as up:
        assert up.wait_gone() == 1
        assert f"Redis did not start with {snapshot}" in up.log()
    assert snapshot.read_bytes() == damaged
