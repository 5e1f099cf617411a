"""Checks this host's installation and its GPUs."""

import os
import platform
import shutil
from collections.abc import Iterator
from importlib import metadata

import baton
from baton.doctor.findings import Finding
from baton.engine.cards import card_bytes
from baton.engine.memory import GB
from baton.proto.errors import SetupError


def check_host() -> Iterator[Finding]:
    try:
        cards = card_bytes()
    except SetupError as error:
        yield Finding("cards", str(error), "Run `nvidia-smi`, which may name the fault.")
        return
    versions = {"Baton": baton.__version__, "Python": platform.python_version()}
    for name in ["torch", "transformers", *(["triton"] if cards else [])]:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            yield Finding("install", f"{name} is missing", "Run `make install` in a clone.")
    yield Finding("install", ", ".join(" ".join(pair) for pair in versions.items()))

    sizes = ", ".join(f"{size / GB:.0f} GB" for size in cards)
    if cards and versions.get("torch", "").endswith("+cpu"):
        remedy = "Remove .venv and run `make install TORCH=cuda`."
        yield Finding("cards", f"{sizes}, but torch is built for the CPU", remedy)
    elif cards and not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        yield Finding("cards", f"{sizes}, but Triton has no C compiler", "Install gcc.")
    else:
        yield Finding("cards", sizes or "none is visible here")
