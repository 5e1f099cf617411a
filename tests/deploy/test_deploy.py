"""The files under deploy/ name only flags and metrics that exist, and guard their Redis."""

import re
import shutil

import psutil
import pytest
import redis
import typer
import yaml

from baton import cli
from baton.services.common.processes import free_port
from baton.services.common.settings import ClusterSettings
from baton.services.directory.store import check_redis
from baton.services.launcher.local_redis import wait_until_listening
from tests import ROOT
from tests.support.cluster import Processes

DEPLOY = ROOT / "deploy"
METRIC = re.compile(r"\b(?:baton|vllm):[a-z0-9_]+")


@pytest.mark.parametrize(
    "name",
    [
        "monitoring/alerts.yaml",
        "monitoring/dashboard.json",
        "kubernetes/decode.yaml",
        "kubernetes/prefill.yaml",
    ],
)
def test_every_metric_exists(tiny_cluster, name):
    body = {"model": tiny_cluster.model, "prompt": "Hi", "max_tokens": 2}
    tiny_cluster.http.post("/v1/completions", json=body).raise_for_status()
    served = {*re.findall(r"^[\w:]+", tiny_cluster.http.get("/metrics").text, re.MULTILINE)}
    named = {*METRIC.findall((DEPLOY / name).read_text())}
    assert named
    assert named - served == set()


def test_every_command_line_parses():
    lines = []
    for role in ("gateway", "prefill", "decode"):
        deployment, *_ = yaml.safe_load_all((DEPLOY / f"kubernetes/{role}.yaml").read_text())
        lines.append(deployment["spec"]["template"]["spec"]["containers"][0]["args"])
    group, _ = yaml.safe_load_all((DEPLOY / "kubernetes/multi-host.yaml").read_text())
    for pod in ("leaderTemplate", "workerTemplate"):
        words = group["spec"]["leaderWorkerTemplate"][pod]["spec"]["containers"][0]["args"]
        lines.append([re.sub(r"\$\(LWS_\w+\)", "1", word) for word in words])
    services = yaml.safe_load((DEPLOY / "compose.rdma.yaml").read_text())["services"]
    lines += [service["command"] for service in services.values()]
    commands = typer.main.get_command(cli.app).commands
    for name, model, *flags in lines:
        assert commands[name].make_context(name, [model, *flags]).params["model"] == model


def redis_of_compose(folder):
    services = yaml.safe_load((DEPLOY.parent / "compose.yaml").read_text())["services"]
    words = [word.replace("$$", "$") for word in services["redis"]["command"]]
    return words, services["gateway"]["environment"]


def redis_of_kubernetes(folder):
    (folder / "password").write_text("from-the-Secret")
    deployment, *_ = yaml.safe_load_all((DEPLOY / "kubernetes/redis.yaml").read_text())
    base = yaml.safe_load((DEPLOY / "kubernetes/kustomization.yaml").read_text())
    variables = dict(line.split("=") for line in base["configMapGenerator"][0]["literals"])
    return deployment["spec"]["template"]["spec"]["containers"][0]["args"], variables


@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server on PATH")
@pytest.mark.parametrize("read", [redis_of_compose, redis_of_kubernetes])
def test_redis_demands_the_password_that_the_services_read(read, tmp_path):
    """The container's command runs on this host, with another folder and address."""
    (*shell, script), variables = read(tmp_path)
    port, file = free_port(), variables["BATON_REDIS_PASSWORD_FILE"]
    script = script.replace(file, str(tmp_path / "password")).replace("/data", str(tmp_path))
    script = script.replace("--save", f"--bind 127.0.0.1 --port {port} --save")
    url = f"redis://127.0.0.1:{port}"
    with Processes() as processes:
        service = processes.start("redis", [*shell, script])
        wait_until_listening(service.process, port)
        with pytest.raises(redis.AuthenticationError):
            redis.Redis.from_url(url, protocol=2).ping()
        settings = ClusterSettings(redis_url=url, redis_password_file=str(tmp_path / "password"))
        check_redis(settings.redis_url)
        shown = service.log() + " ".join(psutil.Process(service.pid).cmdline())
        assert (tmp_path / "password").read_text() not in shown
