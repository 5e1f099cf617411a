import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import httpx
import openai
import psutil
import pytest
import redis

from baton.services.common.processes import free_port
from baton.services.probe import gateway_is_ready
from tests.services.launcher.launcher import BATON, Launcher
from tests.support.cluster import START_SECONDS, clean_environment, wait_for

KEY = "key-of-the-test"
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}


def stream_chat(url, model):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
        options = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        *chunks, last = client.chat.completions.create(model=model, stream=True, **CHAT, **options)
    assert last.usage.completion_tokens == CHAT["max_tokens"]
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def workers(url):
    response = httpx.get(f"{url}/admin/workers", headers={"Authorization": f"Bearer {KEY}"})
    return {row["role"]: row for row in response.raise_for_status().json()["workers"]}


def listening(process):
    return [c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN]


def assert_redis_is_guarded(up):
    url = up.child("gateway-0").environ()["BATON_REDIS_URL"]
    port, password = httpx.URL(url).port, httpx.URL(url).password
    for guess in (None, "wrong"):
        with pytest.raises(redis.AuthenticationError):
            redis.Redis("127.0.0.1", port, password=guess, protocol=2, retry=None).ping()
    assert redis.Redis.from_url(url, protocol=2).ping()
    children = psutil.Process(up.process.pid).children()
    assert password not in up.log() + "".join(word for c in children for word in c.cmdline())


def probe(address):
    command = [sys.executable, "-m", "baton.services.probe", address]
    return subprocess.run(command, timeout=30).returncode


def test_from_the_hub_to_a_streamed_chat_to_ctrl_c(hub, tiny_files, tmp_path):
    commit = hub.publish("acme/tiny", tiny_files)
    port = free_port()
    env = hub.environment(BATON_PORT=str(port), BATON_API_KEY=KEY, BATON_ADMIN_KEY=KEY)
    flags = ["--num-blocks", 40, "--decode-args", "--num-blocks 48"]
    with Launcher(tmp_path, "acme/tiny", *flags, env=env) as up:
        children = {
            name: up.child(name) for name in ("redis", "gateway-0", "prefill-0", "decode-0")
        }
        assert sorted(hub.downloads) == sorted(tiny_files)
        hub.requests.clear()

        url = up.wait_ready()
        assert url == f"http://127.0.0.1:{port}"
        assert hub.requests == []
        assert children["decode-0"].environ()["BATON_REVISION"] == commit
        rows = workers(url)
        assert {role: row["pid"] for role, row in rows.items()} == {
            role: children[f"{role}-0"].pid for role in ("prefill", "decode")
        }
        assert (rows["prefill"]["blocks_total"], rows["decode"]["blocks_total"]) == (40, 48)
        assert "[decode-0] " in up.log()
        assert KEY not in up.log()
        secret = children["decode-0"].environ()["BATON_CLUSTER_SECRET"]
        for child in children.values():
            assert KEY not in " ".join(child.cmdline())
            assert secret not in " ".join(child.cmdline()) + up.log()
            assert {address.ip for address in listening(child)} == {"127.0.0.1"}

        assert_redis_is_guarded(up)

        text = stream_chat(url, "acme/tiny")
        wait_for(lambda: workers(url)["decode"]["kv_bytes_received"])
        assert httpx.get(f"{url}/v1/models").status_code == 401
        curl = up.wait_for_log(r"curl .*\n")[0]
        if shutil.which("curl"):
            answer = json.loads(subprocess.check_output(curl, shell=True, env=env, timeout=60))
            assert answer["usage"]["completion_tokens"] > 0

        children["gateway-0"].kill()
        up.wait_for_log("gateway-0 was killed by signal 9.*restarting it")
        wait_for(lambda: gateway_is_ready(f"{url}/ready"), START_SECONDS)
        assert stream_chat(url, "acme/tiny") == text

        os.killpg(up.process.pid, signal.SIGINT)
        assert up.wait_gone() == 0
        assert "Traceback" not in up.log()


def test_without_a_redis_server_and_then_killed(tiny_model, tmp_path):
    with Launcher(tmp_path, tiny_model, "--both", 1, env=clean_environment(PATH="")) as up:
        url = up.wait_ready()
        assert up.log().count("using fakeredis") == 1
        assert list(workers(url)) == ["both"]
        stream_chat(url, str(tiny_model))
        assert_redis_is_guarded(up)

        up.child("both-0").suspend()
        up.process.kill()
        assert up.wait_gone() == -signal.SIGKILL


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_during_start_up(tiny_model, tmp_path, number):
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("under nohup, the launcher ignores SIGHUP too")
    with Launcher(tmp_path, tiny_model) as up:
        up.child("decode-0")
        up.process.send_signal(number)
        assert up.wait_gone() == 0


@pytest.mark.slow
def test_gateways_share_the_port_and_a_worker_comes_back(tiny_model, tmp_path, redis_url):
    with Launcher(
        tmp_path, tiny_model, "--both", 1, "--gateways", 2, "--redis-url", redis_url
    ) as up:
        url = up.wait_ready()
        assert "started redis" not in up.log()
        address = ("127.0.0.1", httpx.URL(url).port)
        with contextlib.ExitStack() as stack:
            for _ in range(30):
                stack.enter_context(httpx.Client()).get(f"{url}/ready").raise_for_status()
            for name in ("gateway-0", "gateway-1") if sys.platform == "linux" else ():
                assert any(c.laddr == address and c.raddr for c in up.child(name).net_connections())

        for _ in range(10):
            text = stream_chat(url, str(tiny_model))
        for _ in range(10):
            metrics = httpx.get(f"{url}/metrics").text
            assert re.findall(r"^vllm:generation_tokens_total\S* (.*)", metrics, re.M) == ["80.0"]

        with Launcher(
            tmp_path / "second", tiny_model, "--port", address[1], "--gateways", 2
        ) as two:
            assert two.wait_gone() == 1
            assert "cannot listen" in two.log()

        up.child("both-0").terminate()
        up.wait_for_log(r"(?s)both-0 has stopped.*started both-0.*has joined.*has joined")
        wait_for(lambda: all(gateway_is_ready(f"{url}/ready") for _ in range(20)))
        assert stream_chat(url, str(tiny_model)) == text


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_cluster_that_speaks_https(tiny_model, tmp_path):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=a"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *names], cwd=tmp_path, check=True)
    flags = ["--both", 1, "--ssl-certfile", "cert.pem", "--ssl-keyfile", "key.pem"]
    with Launcher(tmp_path, tiny_model, *flags) as up:
        assert (url := up.wait_ready()).startswith("https://")
        env = clean_environment(SSL_CERT_FILE=str(tmp_path / "cert.pem"))
        assert "both" in subprocess.check_output([*BATON, "status", url], env=env, text=True)


@pytest.mark.slow
def test_a_worker_that_cannot_start_ends_all(tiny_model, tmp_path):
    with Launcher(tmp_path, tiny_model, "--decode-args", "--device cuda:99") as up:
        assert up.wait_gone() == 1
        last = up.log().splitlines()[-1]
        assert last.startswith("error: decode-0 exited with status 1")
        assert "cuda:99" in last


def test_an_unsupported_model_is_refused_before_its_weights(hub, tiny_files, tmp_path):
    config = {"model_type": "longt5", "architectures": ["LongT5ForConditionalGeneration"]}
    hub.publish("acme/t5", tiny_files | {"config.json": json.dumps(config).encode()})
    with Launcher(tmp_path, "acme/t5", env=hub.environment()) as up:
        assert up.wait_gone() == 1
        assert "t5" in up.log().splitlines()[-1].lower()
        assert "Traceback" not in up.log()
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads


def test_mistakes_are_reported_before_anything_starts(hub, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in [
            (["--port", taken.getsockname()[1]], "cannot listen on --host 127.0.0.1 --port"),
            (["--redis-url", f"redis://:{KEY}@127.0.0.1:{free_port()}"], "cannot use the Redis"),
            ([], "acme/tinny is not a folder, and the hub has no such model"),
        ]:
            with Launcher(tmp_path, "acme/tinny", *flags, env=hub.environment()) as up:
                assert up.wait_gone() == 1
                assert up.log().splitlines()[-1].startswith(f"error: {message}")
                for unwanted in ("Traceback", "started", KEY):
                    assert unwanted not in up.log()


def test_the_health_checks(tiny_cluster):
    worker = psutil.Process(tiny_cluster.workers()[0]["pid"])
    # One of the worker's two ports is for KV, and does not answer a ping.
    assert sorted(probe(f"tcp://{ip}:{port}") for ip, port in listening(worker)) == [0, 1]
    assert probe(f"{tiny_cluster.url}/ready") == 0
    assert probe(f"http://127.0.0.1:{free_port()}/ready") == 1


@pytest.mark.slow
def test_each_role_gets_its_stages(tiny_model, tmp_path):
    with Launcher(tmp_path, tiny_model, "--prefill-pp", 2, "--decode-tp", 2) as up:
        url = up.wait_ready()
        stream_chat(url, str(tiny_model))
        sizes = {role: (row["pp"], row["tp"]) for role, row in workers(url).items()}
        assert sizes == {"prefill": (2, 1), "decode": (1, 2)}
        os.killpg(up.process.pid, signal.SIGINT)
        assert up.wait_gone() == 0
        assert "Traceback" not in up.log()
