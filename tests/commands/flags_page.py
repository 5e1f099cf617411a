"""Writes docs/flags.md from the settings: python -m tests.commands.flags_page"""

import dataclasses
from typing import Literal, get_args, get_origin

from baton.bench.settings import LoadSettings, Objectives, PaceSettings, ReportSettings
from baton.engine.config import EngineConfig
from baton.plan.settings import PlanSettings
from baton.services.common.settings import ClusterSettings, GatewaySettings, WorkerSettings
from baton.services.launcher.settings import LaunchSettings
from baton.settings import ChatSettings, ClientSettings, OfflineSettings, StatusSettings
from tests import ROOT

PAGE = ROOT / "docs" / "flags.md"
INTRODUCTION = """\
<!-- Written by `python -m tests.commands.flags_page`. Edit the settings dataclasses instead. -->
# Flags

Every flag in these tables is also an environment variable: \
`--max-model-len 4096` is `BATON_MAX_MODEL_LEN=4096`, \
and `--no-enable-prefix-caching` is `BATON_ENABLE_PREFIX_CACHING=false`. The flag wins. Give keys \
as variables: other users of a host can read a command line.

The commands are `baton up`, `gateway`, `prefill`, `decode`, `both` and `run-batch`, which take \
MODEL; `status`, `chat` and `bench`, which take URL; `plan`, which takes TRACE; and `doctor`. Each \
has `--help`. `baton --version` gives the version, and `python -m baton` is the same as `baton`.
"""
OTHER_VARIABLES = """\
## Other variables

These belong to other programs, and keep the meaning that they have there. Compose's are in \
[running.md](running.md#with-docker-compose) and [deploying.md](deploying.md).

| Variable | Use |
|---|---|
| `HF_TOKEN`, `HF_HOME`, `HF_HUB_OFFLINE` | [Downloading models](running.md#models) |
| `VLLM_API_KEY` | A gateway's API key, if it is given no other |
| `XDG_STATE_HOME` | Where the admin key and the [default secret](security.md) are kept |
| `CUDA_VISIBLE_DEVICES` | The cards that Baton may use |
| `OMP_WAIT_POLICY` | Importing Baton sets it to `PASSIVE`, unless it is set |
| `CC`, `TRITON_CACHE_DIR` | Triton's C compiler, which `baton doctor` looks for, and its cache |
| `UCX_NET_DEVICES` | The [RDMA](kv-transfer.md#rdma) ports to use. Baton sets `UCX_TLS` itself |
| `GLOO_SOCKET_IFNAME`, `NCCL_SOCKET_IFNAME` | Between a worker's ranks. Default: loopback |
| `OTEL_SERVICE_NAME` and OpenTelemetry's others | [Spans](operating.md#spans) |

`BATON_CORES_SEAT`, `BATON_HEARTBEAT_FILE`, `BATON_LOG_DROPS_FILE`, `BATON_WEIGHTS_OFFER` and \
`PROMETHEUS_MULTIPROC_DIR` are internal. `baton up` sets them for its own processes: do not set \
them yourself.
"""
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
        "Engine",
        "For `baton prefill`, `decode`, `both`, `run-batch` and `up`. `baton up` "
        "[divides cores and cards](running.md#cores-and-cards) among its workers, "
        "and takes `--gpus` only in `--prefill-args` and its like.",
        EngineConfig,
    ),
    (
        "Batch",
        "For [`baton run-batch`](offline.md), with the engine's flags. "
        "It reads `--input-file` (`-i`) and writes `--output-file` (`-o`).",
        OfflineSettings,
    ),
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
    name = field.name.replace("_", "-")
    if kind is bool:
        return f"| `--{name}`, `--no-{name}` | {'on' if field.default else 'off'} | {text} |"
    if kind == bool | None:
        return f"| `--{name}`, `--no-{name}` | | {text} |"
    literals = [each for each in (kind, *get_args(kind)) if get_origin(each) is Literal]
    choices = "".join(" " + r"\|".join(get_args(each)) for each in literals)
    default = "" if field.default in (None, "") else f"`{field.default}`"
    return f"| `--{name}{choices}` | {default} | {text} |"


def render():
    lines = [INTRODUCTION]
    for title, scope, *groups in SECTIONS:
        lines += [f"## {title}\n\n{scope}\n", "| Flag | Default | Meaning |", "|---|---|---|"]
        lines += [*(row(field) for group in groups for field in dataclasses.fields(group)), ""]
    return "\n".join([*lines, OTHER_VARIABLES])


if __name__ == "__main__":
    PAGE.write_text(render())
