"""Imports go down only and form no circle, and the parts without tensors never load torch."""

import ast
import functools
import graphlib
import re
import subprocess
import sys
from importlib.util import resolve_name

import pytest

from tests import ROOT

BELOW = {
    "services": {"engine", "kv_transfer", "models", "kernels", "proto"},
    "engine": {"models", "kernels", "proto"},
    "models": {"kernels", "proto"},
    "kv_transfer": {"kernels", "proto"},
    "kernels": {"proto"},
    "proto": set(),
}
# The other services that each may import. `common` and `directory` are libraries for all.
SERVICE_IMPORTS = {
    "gateway": {"router"},
    "launcher": {"gateway", "holder", "probe", "worker"},
    "router": set(),
    "worker": set(),
    "holder": set(),
    "probe": set(),
    "directory": set(),
    "common": set(),
}
WITHOUT_TORCH = [
    "services.gateway",
    "services.launcher",
    "services.router",
    "services.directory",
    "proto",
    "engine.scheduling.scheduler",
    "engine.cache",
    "engine.scheduling.sequence",
]


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "baton" else ("baton", *parts)).removesuffix(".__init__")


FILES = {
    module_name(path): path
    for layer in (*BELOW, "baton")
    for path in (ROOT / layer).rglob("*.py")
    if path.resolve() == path  # not through the symlinks in baton/
}


def modules_of(part):
    modules = [name for name in FILES if f"{name}.".startswith(f"baton.{part}.")]
    assert modules, f"there is no {part}"
    return modules


def package_of(module):
    return module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]


@functools.cache
def imported_names(module, for_types=True):
    """The dotted names in all of the module's import statements, those in functions too."""
    package, names = package_of(module), []
    tree = ast.parse(FILES[module].read_text())
    for node in tree.body:
        if not for_types and isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{base}.{alias.name}" for alias in node.names]
    return names


def imports(module, for_types=True):
    """What `module` names in any import statement, with the packages above each."""
    names = [package_of(module), *imported_names(module, for_types)]
    return {name.rsplit(".", up)[0] for name in names for up in range(name.count(".") + 1)}


@pytest.mark.parametrize("layer", BELOW)
def test_imports_go_down(layer):
    tops = {path.stem for path in (ROOT / "baton").iterdir()} - {"__init__"}
    above = {f"baton.{other}" for other in tops - BELOW[layer] - {layer}}
    for module in modules_of(layer):
        # A bare `kernels` or `proto` would be somebody else's package.
        assert not imports(module) & (above | BELOW.keys()), module


def test_no_import_circle():
    def defining_module(name):
        return name if name in FILES else name.rpartition(".")[0]

    graph = {
        module: {*map(defining_module, imported_names(module))} & FILES.keys() - {module}
        for module in FILES
    }
    graphlib.TopologicalSorter(graph).prepare()  # its CycleError lists the circle


def test_services_do_not_import_each_other():
    for module in set(modules_of("services")) - {"baton.services"}:
        own = module.split(".")[2]
        used = {
            name.split(".")[2] for name in imports(module) if name.startswith("baton.services.")
        }
        assert used <= {own, "common", "directory", *SERVICE_IMPORTS[own]}, module


def test_the_gateways_folders_follow_a_request():
    """A request goes http, api, prompt, router, reply, and `api` writes the response."""
    shared = {"errors", "request", "media_sources", "offload", "tenants"}
    may_import = {
        "reply": set(),
        "prompt": {"reply"},
        "http": set(),
        "telemetry": set(),
        "adapters": set(),
        "storage": set(),
        "run": {"prompt", "reply", "telemetry", "backend", "beam_search"},
        "pipeline": {"run", "prompt", "telemetry", "backend", "adapters"},
        "speech": {"prompt", "backend"},
        "api": {"http", "pipeline", "run", "prompt", "reply", "telemetry", "adapters", "storage"}
        | {"speech"},
    } | dict.fromkeys(shared, frozenset())
    for part, allowed in may_import.items():
        for module in modules_of(f"services.gateway.{part}"):
            own = (name for name in imports(module) if name.startswith("baton.services.gateway."))
            assert {name.split(".")[3] for name in own} <= {part, *shared, *allowed}, module


@pytest.mark.parametrize("part", ["engine.scheduling", "services"])
def test_scheduling_and_services_do_not_know_of_mamba(part):
    for module in modules_of(part):
        assert not re.search("mamba", FILES[module].read_text(), re.IGNORECASE), module


@pytest.mark.parametrize("part", WITHOUT_TORCH)
def test_no_torch(part):
    chains = [[module] for module in modules_of(part)]
    seen = {"baton"}  # it imports `LLM` only when that is asked for
    while chains:
        chain = chains.pop()
        found = imports(chain[-1], for_types=False)
        assert not found & {"torch", "triton"}, " imports ".join([*chain, "torch or triton"])
        chains += [[*chain, module] for module in found & FILES.keys() - seen]
        seen |= found


def test_the_gateway_imports_transformers_only_after_shutting_torch_out():
    modules = "baton.cli, baton.services.gateway.main, baton.services.launcher.main"
    code = f"import sys, {modules}; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
