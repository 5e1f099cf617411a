"""The package works when installed, far from the checkout and its symlinks."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest

from tests import ROOT
from tests.services.launcher.launcher import Launcher
from tests.support.cluster import clean_environment


def run(*words, **options):
    return subprocess.check_output([str(word) for word in words], text=True, **options).strip()


def wheel(folder):
    """Built from a source distribution, as a release is."""
    run("git", "clone", "--quiet", ROOT, folder / "clone")
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", folder / "clone", cwd=folder)
    return next(folder.glob("dist/*.whl"))


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the usual torch has no CUDA")
@pytest.mark.parametrize(("torch", "status"), [("cpu", 0), ("cpu", 1), ("cuda", 0)])
def test_cpu_torch_is_tried_first_and_may_fail(tmp_path, torch, status):
    python = tmp_path / "python"  # a stand-in that shows its arguments
    python.write_text(f'#!/bin/sh\necho "$*"\ncase "$*" in *--index-url*) exit {status}; esac\n')
    python.chmod(0o755)
    env = clean_environment(TORCH_CPU_INDEX="mirror")
    *first, last = run("sh", ROOT / "deploy/install.sh", torch, python, ".", env=env).splitlines()
    assert last.endswith("constraints.txt .")
    assert any(line.endswith("--index-url mirror torch") for line in first) == (torch == "cpu")
    assert any("out of reach" in line for line in first) == bool(status)


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_last_commit_installs_and_serves(source, tiny_model, tmp_path):
    prefix = tmp_path / "venv"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source(tmp_path))
    # This lends our dependencies, but not the editable install: .pth files there are not read.
    (site,) = prefix.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    env = clean_environment(PYTHONPATH="")
    where = "import baton.proto.control as module; print(module.__file__)"
    assert Path(run(python, "-c", where, cwd=tmp_path, env=env)).is_relative_to(site)

    with Launcher(tmp_path, tiny_model, baton=[prefix / "bin" / "baton"], env=env) as up:
        body = {"model": str(tiny_model), "prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
        response = httpx.post(f"{up.wait_ready()}/v1/completions", json=body, timeout=60)
        assert response.raise_for_status().json()["usage"]["completion_tokens"] == 4
        up.process.terminate()
        assert up.wait_gone() == 0
