"""Writes docs/flags.md from the settings: python -m tests.commands.flags_page"""

import dataclasses
from typing import Literal, get_args, get_origin

from baton.bench.settings import LoadSettings, Objectives, PaceSettings, ReportSettings
from baton.engine.config import EngineConfig
from baton.plan.settings import PlanSettings
from baton.services.common.hosts import HostSettings
from baton.services.common.settings import ClusterSettings, GatewaySettings, WorkerSettings
from baton.services.launcher.settings import LaunchSettings, ScaleSettings
from baton.settings import ChatSettings, ClientSettings, OfflineSettings, StatusSettings
from tests import ROOT

PAGE = ROOT / "docs" / "flags.md"
INTRODUCTION = """\
<!-- Written by `python -m tests.commands.flags_page`. Edit the settings dataclasses instead. -->
# Flags

Every flag is also a variable, which it overrides: \
`--max-model-len 4096` is `BATON_MAX_MODEL_LEN=4096`. A switch has a negative, such as \
`--no-enable-prefix-caching` or `BATON_ENABLE_PREFIX_CACHING=false`. Give keys as variables: \
other users can read a command line.

The commands are `baton up`, [`serve`](migration.md), `gateway`, `prefill`, `decode`, `both` and \
`run-batch`, which take \
MODEL; `status`, `scale`, `chat` and `bench`, which take URL; `plan`, which may take TRACE; \
and `doctor`. Each \
has `--help`. `baton --version` and `python -m baton` work too.
"""
OTHER_VARIABLES = """\
## Other variables

These keep their usual meanings, as do those of [the hub](running.md#models) and \
[OpenTelemetry](operating.md#spans): `VLLM_API_KEY`, \
[Vertex AI's](api.md#vertex-ai) `AIP_HTTP_PORT`, `AIP_PREDICT_ROUTE` and `AIP_HEALTH_ROUTE`, \
`XDG_STATE_HOME` (for the admin key and \
default secret), `CUDA_VISIBLE_DEVICES`, `CC`, `TRITON_CACHE_DIR`, `UCX_NET_DEVICES` (Baton sets \
`UCX_TLS`), `GLOO_SOCKET_IFNAME` and `NCCL_SOCKET_IFNAME` (default: loopback, or the way \
to `--master-addr`), torchrun's, and \
`OMP_WAIT_POLICY` (importing Baton defaults it to `PASSIVE`).

`BATON_CORE_SHARE`, `BATON_HEARTBEAT_FILE`, `BATON_LOG_DROPS_FILE`, `BATON_WEIGHTS_FILE`, \
`BATON_WEIGHTS_OFFER` and `PROMETHEUS_MULTIPROC_DIR` are for `baton up` alone to set.
"""


def flag(field):
    return "--" + field.name.replace("_", "-")


SECTIONS = [
    (
        "Launcher",
        "For `baton up`. `--prefill-args` and its like take the worker and engine flags.",
        LaunchSettings,
    ),
    ("Cluster", "For `baton up`, `baton doctor` and every service.", ClusterSettings),
    (
        "Gateway",
        "For `baton gateway` and `baton up`, which sets `--initial-workers` and `--reuse-port`.",
        GatewaySettings,
    ),
    (
        "Worker",
        "For `baton prefill`, `decode`, `both` and `up`. Under `baton up`, `--host` and `--port` "
        "are the gateway's, and there is no `--advertise-host` or `--probe-port`.",
        WorkerSettings,
    ),
    (
        "Hosts",
        "For [a worker on several hosts](parallelism.md#several-hosts), and `baton doctor`.",
        HostSettings,
    ),
    (
        "Engine",
        "For `baton prefill`, `decode`, `both`, `run-batch` and `up`. `baton up` "
        "[divides cores and cards](running.md#cores-and-cards) among its workers, "
        "and takes `--gpus` only in `--prefill-args` and its like.",
        EngineConfig,
    ),
    (
        "Batch",
        "[`baton run-batch`](offline.md) reads `--input-file` (`-i`) and writes `--output-file` "
        "(`-o`). It takes the engine's flags and, as above, "
        + ", ".join(f"`{flag(field)}`" for field in dataclasses.fields(OfflineSettings))
        + ".",
    ),
    ("Scale", "For [`baton scale`](balancing.md#scaling). They have no variables.", ScaleSettings),
    ("Status", "For `baton status`.", StatusSettings),
    ("Server", "For `baton chat` and `baton bench`.", ClientSettings),
    ("Chat", "For `baton chat`.", ChatSettings),
    (
        "Benchmark",
        "For [`baton bench`](bench.md).",
        *(LoadSettings, PaceSettings, Objectives, ReportSettings),
    ),
    ("Plan", "For [`baton plan`](plan.md), with the benchmark's objectives.", PlanSettings),
]


def row(field):
    kind, text = get_args(field.type)
    if kind is bool:
        return f"| `{flag(field)}` | {'on' if field.default else 'off'} | {text} |"
    literals = [each for each in (kind, *get_args(kind)) if get_origin(each) is Literal]
    choices = "".join(" " + r"\|".join(get_args(each)) for each in literals)
    default = "" if field.default in (None, "") else f"`{field.default}`"
    return f"| `{flag(field)}{choices}` | {default} | {text} |"


def render():
    lines = [INTRODUCTION]
    for title, scope, *groups in SECTIONS:
        lines.append(f"## {title}\n\n{scope}\n")
        if rows := [row(field) for group in groups for field in dataclasses.fields(group)]:
            lines += ["| Flag | Default | Meaning |", "|---|---|---|", *rows, ""]
    return "\n".join([*lines, OTHER_VARIABLES])


if __name__ == "__main__":
    PAGE.write_text(render())
