"""The files under deploy/ name only flags and metrics that exist."""

import re
from pathlib import Path

import pytest
import typer
import yaml

from baton import cli

DEPLOY = Path(__file__).parents[2] / "deploy"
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
    services = yaml.safe_load((DEPLOY / "compose.rdma.yaml").read_text())["services"]
    lines += [service["command"] for service in services.values()]
    commands = typer.main.get_command(cli.app).commands
    for name, model, *flags in lines:
        assert commands[name].make_context(name, [model, *flags]).params["model"] == model
