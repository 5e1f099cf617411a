"""The flags that put a gateway behind a proxy, before a browser or on TLS."""

import shutil
import ssl
import subprocess

import httpx
import pytest

from baton.proto.errors import SetupError
from baton.services.common.processes import free_port, python_module
from baton.services.common.settings import ClusterSettings, GatewaySettings
from baton.services.gateway.main import run_gateway
from tests.services.gateway.support import CHAT, HELLO, metric, post
from tests.support.cluster import Processes, clean_environment, wait_for


def test_served_names(agent):
    assert [model.id for model in agent.openai.models.list()] == ["agent"]
    for name in ("agent", "alias", agent.model):
        assert post(agent, CHAT, model=name, messages=HELLO)["model"] == "agent"
    assert metric(agent, "baton:worker_ready", model_name="agent") == 1


def test_cors(agent, scripted):
    def allowed(cluster, origin):
        asked = {"Access-Control-Request-Method": "POST", "Origin": origin, "Authorization": ""}
        asked["Access-Control-Request-Headers"] = "authorization"
        return cluster.http.options(CHAT, headers=asked).is_success

    assert allowed(agent, "http://app.example")
    assert not allowed(agent, "http://other.example")
    assert not allowed(scripted, "http://app.example")
    origin = {"Origin": "http://app.example"}
    response = agent.http.post(CHAT, json={"messages": HELLO, "stream": True}, headers=origin)
    assert response.headers["access-control-allow-origin"] == "http://app.example"


def test_root_path(agent):
    assert '="/' not in agent.http.get("/docs").text  # its links are relative
    assert agent.http.get("/openapi.json").json()["servers"] == [{"url": "/llm"}]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls(tiny_model, redis_url, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, timeout=60)
    flags = ["--redis-url", redis_url, "--port", port]
    flags += ["--ssl-certfile", certificate, "--ssl-keyfile", key]
    with Processes() as processes:
        command = [*python_module("baton"), "gateway", tiny_model, *flags]
        gateway = processes.start("gateway", command, clean_environment())
        wait_for(lambda: "serving" in gateway.log(), 120, gateway.log)
        trusted = ssl.create_default_context(cafile=certificate)
        url = f"https://127.0.0.1:{port}/health"
        assert httpx.get(url, verify=trusted, trust_env=False, timeout=30).is_success


@pytest.mark.parametrize(
    "flags", [{"ssl_keyfile": "key.pem"}, {"ssl_certfile": __file__}, {"api_key": [""]}]
)
def test_a_bad_flag_is_named(flags):
    with pytest.raises(SetupError, match=next(iter(flags)).replace("_", "-")):
        run_gateway("unused", ClusterSettings(), GatewaySettings(**flags))
