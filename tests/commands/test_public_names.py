"""Holds the code to public_names.txt, which is the promise of docs/compatibility.md."""

import dataclasses
import inspect
import re
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import get_args
from unittest.mock import MagicMock

import msgspec
import typer

import baton
import baton.formats
from baton import cli
from baton.bench.results import Results
from baton.engine.guidance import processors
from baton.offline.llm import Result
from baton.proto.control import AdapterUse, Load
from baton.services import probe
from baton.services.common.keys import Keys
from baton.services.common.settings import GatewaySettings
from baton.services.common.worker_metrics import WorkerCollector
from baton.services.common.worker_snapshot import WorkerSnapshot
from baton.services.gateway.api.web_page import page_routes
from baton.services.gateway.app import create_app
from baton.services.gateway.http.shutdown import Drain
from baton.services.gateway.reply import formats
from baton.services.gateway.telemetry.balance_metrics import BalanceCollector
from baton.services.gateway.telemetry.log_metrics import LogCollector
from baton.services.gateway.telemetry.lora_metrics import AdapterCollector
from baton.services.gateway.telemetry.metrics import Metrics
from tests import ROOT

LIST = Path(__file__).with_name("public_names.txt")


def listed():
    places, names = [], set()
    for line in LIST.read_text().splitlines():
        if line.startswith("["):
            places = line.strip("[]").split(", ")
        elif not line.startswith("#"):
            names |= {(place, name) for place in places for name in line.split()}
    return names


def of_commands():
    root = typer.main.get_command(cli.app)
    commands = {"baton": root} | {f"baton {name}": each for name, each in root.commands.items()}
    for place, command in commands.items():
        for parameter in command.params:
            first, *others = parameter.opts + parameter.secondary_opts
            values = get_args(parameter.type_descriptor.annotation)  # or a repeated flag's type
            choices = [f"{first}={each}" for each in values if isinstance(each, str)]
            yield place, [*(choices or [first]), *others]
            yield "variables", parameter.envvar or []


def fields(schema, definitions=None, above=""):
    """The dotted path of each field in a JSON schema, or anywhere in a part of the OpenAPI page."""
    if isinstance(schema, list):
        for each in schema:
            yield from fields(each, definitions, above)
    elif isinstance(schema, dict):
        if "$ref" in schema:
            schema = definitions[schema["$ref"].rpartition("/")[2]]
        rest = {key: value for key, value in schema.items() if key != "$defs"}
        named = rest.pop("properties", {})
        if keys := rest.get("propertyNames", {}).get("enum"):  # a dict with fixed keys
            named = dict.fromkeys(keys, rest.pop("additionalProperties"))
        for name, inner in named.items():
            yield above + name
            yield from fields(inner, definitions, f"{above}{name}.")
        yield from fields(list(rest.values()), definitions, above)


def of_routes():
    parts = [MagicMock() for _ in range(7)]
    settings, keys = GatewaySettings(), Keys({}, None)
    app = create_app(*parts, Drain(0), settings, keys, "127.0.0.1")
    for route in (*app.routes, *page_routes().routes):
        if not getattr(route, "include_in_schema", True) and not route.path.startswith("/page/"):
            yield "GET routes", [route.path]
    for path, methods in app.openapi()["paths"].items():
        for method, route in methods.items():
            yield f"{method.upper()} routes", [path]
            yield f"to {path}", fields(route.get("requestBody"))
            yield f"from {path}", fields(route["responses"]["200"])


def of_metrics():
    metrics = Metrics("model")
    metrics.base.count_http("/", 200)  # a series with labels shows once it has counted something
    metrics.base.count_run(MagicMock(seconds={}, reason="load", failovers=0, migrations=0))
    info = MagicMock(id="worker", role="both", block_size=16)
    load = Load(drafted_by_position=[1], accepted_by_position=[1], expert_tokens=[1])
    workers = [WorkerSnapshot(info, "ready", load, adapter_use=AdapterUse(1, [], []))].copy
    metrics.registry.register(LogCollector("m"))
    metrics.registry.register(BalanceCollector("m", lambda: 1))
    collectors = metrics.registry, WorkerCollector("m", workers), AdapterCollector("m", workers, {})
    for family in (family for collector in collectors for family in collector.collect()):
        if not family.name.startswith("process_"):
            labels = ",".join(sorted(family.samples[0].labels.keys() - {"le"}))
            name = family.name + "_total" * (family.type == "counter")
            yield f"{family.type}s", [f"{name}{{{labels}}}"]


def of_python():
    yield "import baton", [name for name in (*baton.__all__, "__version__") if hasattr(baton, name)]
    for name, method in vars(baton.LLM).items():
        if not name.startswith("_") or name in ("__init__", "__enter__", "__exit__"):
            _, *parameters = inspect.signature(method).parameters.values()
            named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            yield "LLM", [name, *(f"{name}({each})" for each in named)]
    yield "a result of LLM", [field.name for field in dataclasses.fields(Result)]
    yield "python -m", [probe.__name__]
    yield "entry-point groups", [processors.GROUP, formats.GROUP]
    yield "baton.formats", baton.formats.__all__


def of_files():
    schema = msgspec.json.schema(Results)
    yield "baton bench --json", fields(schema, schema["$defs"])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield "extras", project["optional-dependencies"].keys() - {"dev"}
    for path in [*ROOT.glob("compose*.yaml"), *ROOT.glob("deploy/compose*.yaml")]:
        yield "Compose variables", re.findall(r"\$\{(?!BATON_)(\w+)", path.read_text())


def offered():
    sources = (of_commands, of_routes, of_metrics, of_python, of_files)
    return {(place, name) for source in sources for place, names in source() for name in names}


def shown(names):
    by_place = defaultdict(list)
    for place, name in sorted(names):
        by_place[place].append(name)
    return "".join(f"\n[{place}]\n{' '.join(each)}" for place, each in by_place.items())


def test_no_public_name_goes_and_none_comes_by_accident():
    promised, found = listed(), offered()
    gone, new = shown(promised - found), shown(found - promised)
    assert not gone, f"Users rely on these, so they must keep working:{gone}"
    assert not new, f"If these are to be kept for ever, add them to {LIST.name}:{new}"
