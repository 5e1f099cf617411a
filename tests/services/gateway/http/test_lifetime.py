"""What a gateway takes from its checkpoint at the start, and what it tells clients at the end."""

import json
import shutil
import socket
import time

import httpx
import openai
import psutil
import pytest
from anyio.from_thread import start_blocking_portal

from baton.services.gateway.api.streaming import READER_SECONDS
from baton.services.gateway.http.shutdown import GRACE_SECONDS
from tests.services.gateway.scripted import ScriptedWorker
from tests.services.gateway.support import (
    API_KEY,
    CHAT,
    COMPLETIONS,
    HELLO,
    ScriptedCluster,
    post,
    scripted_cluster,
)
from tests.support.checkpoints import EOS
from tests.support.cluster import wait_for


@pytest.mark.slow
def test_the_checkpoints_defaults_and_a_shutdown_in_mid_stream(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": None, "max_new_tokens": 7}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    with scripted_cluster(folder, "--drain-timeout", 1) as cluster:
        post(cluster, CHAT, messages=HELLO, top_p=0.5)
        post(cluster, "/generate", inputs="Hi", parameters={"do_sample": True})
        chat, tgi = (request.params for request in cluster.worker.requests)
        assert (chat.temperature, chat.top_p, chat.max_tokens) == (0.6, 0.5, 7)
        assert (tgi.temperature, tgi.top_p) == (1, 1)

        cluster.say("a", end=False)
        stream = cluster.openai.chat.completions.create(model="", messages=HELLO, stream=True)
        assert cluster.gateway.stop() == 0
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


@pytest.mark.slow
def test_a_draining_gateway_fails_ready_and_finishes_its_stream(tiny_model):
    with scripted_cluster(tiny_model) as cluster:
        cluster.say("a", end=False)
        stream = cluster.openai.completions.create(model="", prompt="Hi", stream=True)
        cluster.gateway.process.terminate()
        wait_for(lambda: cluster.http.get("/ready").status_code == 503)
        wait_for(lambda: cluster.http.get("/health").headers.get("connection") == "close", 2)
        late = {"prompt": "Hi", "max_tokens": 1}
        post(cluster, **late)
        time.sleep(GRACE_SECONDS)
        response = cluster.http.post(COMPLETIONS, json=late)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        cluster.say("abc")
        assert "".join(chunk.choices[0].text for chunk in stream) == "abc"
        assert cluster.gateway.process.wait(10) == 0


@pytest.mark.slow
def test_a_client_that_does_not_read_is_given_up(tiny_model):
    with scripted_cluster(tiny_model, context=10**6) as cluster, socket.socket() as connection:
        cluster.worker.script, cluster.worker.step_seconds = [EOS - 200] * 10**6, 0.02
        cluster.worker.burst = 8
        fields = {"messages": HELLO, "n": 16, "stream": True, "logprobs": True}
        body = json.dumps(fields).encode()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(30)
        connection.connect(("127.0.0.1", cluster.http.base_url.port))
        gateway = psutil.Process(cluster.gateway.pid)
        before = gateway.memory_info().rss
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        wait_for(lambda: cluster.worker.open_jobs)
        wait_for(lambda: not cluster.worker.open_jobs, 6 * READER_SECONDS)
        assert gateway.memory_info().rss - before < 200e6
        tail = b""
        while b"[DONE]" not in tail:
            piece = connection.recv(2**16)
            assert piece
            tail = tail[-500:] + piece
        assert b"did not read the stream" in tail


@pytest.mark.slow
def test_a_draining_gateway_leaves_a_shared_port_to_the_other(tiny_model):
    with scripted_cluster(tiny_model, "--reuse-port") as cluster:
        cluster.say("a", end=False)
        stream = cluster.openai.completions.create(model="", prompt="Hi", stream=True)
        other = cluster.start("other", cluster.gateway.process.args)
        wait_for(lambda: "has joined" in other.log(), 120)
        cluster.gateway.process.terminate()
        wait_for(lambda: "draining" in cluster.gateway.log())
        wait_for(lambda: httpx.get(f"{cluster.url}/ready", trust_env=False).is_success)
        assert all(httpx.get(f"{cluster.url}/ready", trust_env=False).is_success for _ in range(12))
        cluster.say("abc")
        assert "".join(chunk.choices[0].text for chunk in stream) == "abc"
        assert cluster.gateway.process.wait(10) == 0


def test_on_a_shared_port_a_request_waits_for_a_worker_that_has_just_joined(tiny_model):
    with (
        ScriptedCluster(tiny_model, ["--reuse-port"]) as cluster,
        start_blocking_portal() as portal,
    ):
        cluster.http.headers["Authorization"] = f"Bearer {API_KEY}"
        assert cluster.http.post(COMPLETIONS, json={"prompt": "Hi"}).status_code == 503
        with portal.wrap_async_context_manager(ScriptedWorker(cluster, EOS, vocab_size=EOS + 1)):
            post(cluster, prompt=[1, 2])  # sooner than the gateway next reads the directory
