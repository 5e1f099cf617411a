"""Finds the Python files that a checkpoint brings. Nothing here runs them."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from baton.models.loading.config_files import read_config
from baton.proto.errors import SetupError

_RELATIVE_IMPORT = re.compile(rb"^\s*(?:from|import)\s+\.(\w+)", re.MULTILINE)


def named_classes(folder: Path, config_name: str) -> dict[str, list[str | None]]:
    """A config's `auto_map`, each entry as a list. A tokenizer has a slow and a fast class."""
    try:
        entries = read_config(folder, config_name).get("auto_map")
    except SetupError:  # whoever needs the rest of the file reports that
        return {}
    if not isinstance(entries, dict):
        entries = {"AutoTokenizer": entries or []}  # an older spelling
    return {key: each if isinstance(each, list) else [each] for key, each in entries.items()}


def fetch_code(folder: Path, fetch: Callable[[str], Path | None]) -> None:
    """Fetches the modules that the configs name, and those that they import in turn."""
    maps = (named_classes(folder, name) for name in ("config.json", "tokenizer_config.json"))
    classes = (str(name) for each in maps for names in each.values() for name in names)
    # transformers itself fetches a class from another repository, named "owner/repo--module.Class".
    wanted = {found[1] for name in classes if (found := re.fullmatch(r"(\w+)\.\w+", name))}
    fetched = set[str]()
    while wanted := wanted - fetched:
        fetched.add(module := wanted.pop())
        if file := fetch(f"{module}.py"):
            wanted |= {name.decode() for name in _RELATIVE_IMPORT.findall(file.read_bytes())}


def code_digest(folder: Path) -> str:
    digests = (hashlib.sha256(file.read_bytes()).digest() for file in sorted(folder.glob("*.py")))
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
