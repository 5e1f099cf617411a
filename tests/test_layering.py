"""Imports go down only, and the parts without tensors never load torch."""

import ast
import functools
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
FILES = {
    ".".join(("baton", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path
    for layer in BELOW
    for path in (ROOT / layer).rglob("*.py")
}


def modules_of(part):
    modules = [name for name in FILES if f"{name}.".startswith(f"baton.{part}.")]
    assert modules, f"there is no {part}"
    return modules


@functools.cache
def imports(module, for_types=True):
    """What `module` names in any import statement, with the packages above each."""
    path = FILES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    names = [package]
    tree = ast.parse(path.read_text())
    for node in tree.body:
        if not for_types and isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{base}.{alias.name}" for alias in node.names]
    return {name.rsplit(".", up)[0] for name in names for up in range(name.count(".") + 1)}


@pytest.mark.parametrize("layer", BELOW)
def test_imports_go_down(layer):
    tops = {path.stem for path in (ROOT / "baton").iterdir()} - {"__init__"}
    above = {f"baton.{other}" for other in tops - BELOW[layer] - {layer}}
    for module in modules_of(layer):
        # A bare `kernels` or `proto` would be somebody else's package.
        assert not imports(module) & (above | BELOW.keys()), module


@pytest.mark.parametrize("part", WITHOUT_TORCH)
def test_no_torch(part):
    chains = [[module] for module in modules_of(part)]
    seen = set()
    while chains:
        chain = chains.pop()
        found = imports(chain[-1], for_types=False)
        assert not found & {"torch", "triton"}, " imports ".join([*chain, "torch or triton"])
        chains += [[*chain, module] for module in found & FILES.keys() - seen]
        seen |= found
