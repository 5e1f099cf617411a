"""The `baton` command. Each service is imported by its own command, so that --help is quick."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import baton
from baton.bench.settings import LoadSettings, Objectives, PaceSettings, ReportSettings
from baton.engine.config import EngineConfig
from baton.plan.settings import PlanSettings
from baton.proto.control import WorkerRole
from baton.proto.errors import SetupError
from baton.services.common.flags import build, declare, options, parse
from baton.services.common.hosts import TORCHRUN_VARIABLE, HostSettings
from baton.services.common.logs import set_up_logging
from baton.services.common.settings import ClusterSettings, GatewaySettings, WorkerSettings
from baton.services.launcher.settings import LaunchSettings, ScaleSettings
from baton.settings import ChatSettings, ClientSettings, OfflineSettings, StatusSettings

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")]
Url = Annotated[str, typer.Argument(metavar="URL", help="The server's address.")]
Trace = Annotated[
    Path | None, typer.Argument(metavar="[TRACE]", help="A trace in Mooncake's format.")
]
Command = Callable[..., None]

# Under `baton up` the workers stay on loopback and take free ports.
ADDRESS = ("host", "port", "advertise_host", "probe_port", "media_port")
LOCAL_URL = f"http://{GatewaySettings.host}:{GatewaySettings.port}"

app = typer.Typer(
    help="A disaggregated LLM server. Every flag is also a variable: --api-key is BATON_API_KEY.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _command(name: str, text: str, *groups: list[Parameter]) -> Callable[[Command], Command]:
    def register(command: Command) -> Command:
        declare(command, [parameter for group in groups for parameter in group])
        return app.command(name, help=text)(command)

    return register


def _show_version(asked: bool) -> None:
    if asked:
        print(f"baton {baton.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@_command(
    "up",
    "Start Redis, a gateway and workers on this host.",
    options(LaunchSettings, "Launcher"),
    options(ClusterSettings, "Cluster", omit=["redis_url"]),
    options(
        GatewaySettings,
        "Gateway",
        omit=["initial_workers", "reuse_port", "trust_remote_code", "language_model_only"],
    ),
    options(WorkerSettings, "Worker", omit=ADDRESS),
    options(EngineConfig, "Engine", omit=["gpus"]),
)
def _up(model: Model, **values: Any) -> None:
    from baton.engine.cards import card_bytes
    from baton.services.gateway.adapters.names import named_adapters
    from baton.services.launcher.main import run_cluster
    from baton.services.launcher.plan import WorkerPlan

    launch = build(LaunchSettings, values)
    cluster = build(ClusterSettings, values, omit=["redis_url"])
    gateway = build(GatewaySettings, values)
    # Resolved here, so that a bad adapter is reported before the model is loaded.
    if named_adapters(gateway.lora_modules, gateway.model_names(model)):
        values["enable_lora"] = True
    values["lazy_tower"] |= launch.encode > 0
    engine = build(EngineConfig, values)
    cards = 0 if engine.device == "cpu" else len(card_bytes())
    shared = [
        *options(build(WorkerSettings, values, ADDRESS), "Worker", omit=ADDRESS, from_env=False),
        *options(engine, "Engine", from_env=False),
    ]
    templates = {}
    for role, flags in launch.args.items():
        try:
            own = parse(flags, shared)
            settings, engine = build(WorkerSettings, own), build(EngineConfig, own)
        except (ValueError, SetupError) as error:
            raise SetupError(f"in --{role}-args: {error}") from error
        templates[role] = WorkerPlan(role, settings, engine, "--gpu-memory-utilization" in flags)
    asked, launch = launch, launch.fitted_to(templates["both"].engine, cards)
    if gateway.balance_roles is None and not asked.names_layout and (launch.both or 0) > 1:
        gateway = replace(gateway, balance_roles=True)
    workers = [templates[role] for role, count in launch.counts.items() for _ in range(count)]
    set_up_logging(cluster.log_level)
    os.environ.pop(TORCHRUN_VARIABLE, None)  # or workers would pose as a calling trainer's ranks
    run_cluster(model, cluster, gateway, workers, launch, templates=templates)


@_command(
    "scale",
    "Add or drain workers of your running `baton up`, and show how many it has.",
    # The variables of these names are meant for `baton up`.
    options(ScaleSettings, "Workers", from_env=False),
)
def _scale(url: Url = LOCAL_URL, **values: Any) -> None:
    from baton.scale import run_scale

    run_scale(url, {cast(WorkerRole, role): n for role, n in values.items() if n is not None})


@app.command(
    "serve",
    help="Like `up`, but from a vLLM command line. It also takes the flags of `up`.",
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    options_metavar="MODEL [FLAGS]",
)
def _serve(context: typer.Context) -> None:
    from baton.serve.translation import translate

    up = cast(Any, context.find_root().command).commands["up"]
    flags = {name: each for each in up.params for name in (*each.opts, *each.secondary_opts)}
    own = {name[2:]: not each.is_flag for name, each in flags.items() if name.startswith("--")}
    launch = translate(context.args, own)
    os.environ.update(launch.variables)  # before huggingface_hub is imported, which reads them
    for note in launch.notes:
        print(note, file=sys.stderr)
    up.main(launch.words, prog_name="baton serve")


@_command(
    "gateway",
    "Serve the HTTP API over the workers that Redis lists.",
    options(ClusterSettings, "Cluster"),
    options(GatewaySettings, "Gateway"),
)
def _gateway(model: Model, **values: Any) -> None:
    cluster, settings = build(ClusterSettings, values), build(GatewaySettings, values)
    cluster.check_listening(settings.host)
    set_up_logging(cluster.log_level)

    from baton.services.gateway.main import run_gateway

    run_gateway(model, cluster, settings)


_WORKER_OPTIONS = (
    options(ClusterSettings, "Cluster"),
    options(WorkerSettings, "Worker"),
    options(HostSettings, "Hosts"),
    options(EngineConfig, "Engine"),
)


@_command("encode", "Start a worker that runs the tower for other workers.", *_WORKER_OPTIONS)
@_command("both", "Start a worker that prefills and decodes.", *_WORKER_OPTIONS)
@_command("decode", "Start a worker that generates tokens.", *_WORKER_OPTIONS)
@_command("prefill", "Start a worker that computes prompts.", *_WORKER_OPTIONS)
def _worker(context: typer.Context, model: Model, **values: Any) -> None:
    cluster, settings = build(ClusterSettings, values), build(WorkerSettings, values)
    engine, hosts = build(EngineConfig, values), build(HostSettings, values)
    cluster.check_listening(settings.host)
    set_up_logging(cluster.log_level)

    from baton.services.worker.main import run_worker

    run_worker(model, cast(WorkerRole, context.info_name), cluster, settings, engine, hosts)


@_command("status", "Show a cluster's workers.", options(StatusSettings, "Server"))
def _status(url: Url = LOCAL_URL, **values: Any) -> None:
    from baton.status import show_status

    show_status(url, build(StatusSettings, values).admin_key)


@_command(
    "doctor",
    "Check this install, Redis, the secret, and KV between each pair of workers. With --nnodes, "
    "check instead that hosts can form one worker.",
    options(ClusterSettings, "Cluster"),
    options(HostSettings, "Hosts"),
)
def _doctor(**values: Any) -> None:
    from baton.doctor.main import run_doctor

    run_doctor(build(ClusterSettings, values), build(HostSettings, values))


@_command(
    "chat",
    "Chat with any OpenAI-style server.",
    options(ClientSettings, "Server"),
    options(ChatSettings, "Chat"),
)
def _chat(url: Url = LOCAL_URL, **values: Any) -> None:
    from baton.chat import run_chat

    run_chat(url, build(ClientSettings, values), build(ChatSettings, values))


@_command(
    "bench",
    "Measure any OpenAI-style server under load.",
    options(ClientSettings, "Server"),
    options(LoadSettings, "Load"),
    options(PaceSettings, "Pace"),
    options(Objectives, "Goodput"),
    options(ReportSettings, "Report"),
)
def _bench(url: Url = LOCAL_URL, **values: Any) -> None:
    from baton.bench.main import run_bench

    run_bench(
        url,
        build(ClientSettings, values),
        build(LoadSettings, values),
        build(PaceSettings, values),
        build(Objectives, values),
        build(ReportSettings, values),
    )


@_command(
    "run-batch",
    "Answer an OpenAI batch file with no server. Run it again to go on after an interruption.",
    options(OfflineSettings, "Model"),
    options(EngineConfig, "Engine"),
)
def _run_batch(
    model: Model,
    input_file: Annotated[Path, typer.Option("--input-file", "-i", help="A request a line.")],
    output_file: Annotated[Path, typer.Option("--output-file", "-o", help="An answer a line.")],
    **values: Any,
) -> None:
    settings, engine = build(OfflineSettings, values), build(EngineConfig, values)
    set_up_logging("info")

    from baton.offline.batch import run_batch

    run_batch(model, input_file, output_file, settings, engine)


@_command(
    "plan",
    "Say what fits on your cards, simulate a load, and recommend TP, DP and the split.",
    options(PlanSettings, "Plan"),
    options(Objectives, "Objectives"),
)
def _plan(trace: Trace = None, **values: Any) -> None:
    from baton.plan.main import run_plan

    run_plan(trace, build(PlanSettings, values), build(Objectives, values))


def main() -> None:
    try:
        app(prog_name="baton")
    except SetupError as error:
        sys.exit(f"error: {error}")
