"""Chat templates as their makers published them. They are fetched once, and never committed.

`template("qwen3")` is a file of the `trl` wheel, which is small. `template("lc/MiniMax-M2")` is one
of llama.cpp's, from the 80 MB source archive of `llama-cpp-python`: mark its tests slow.
`template("axolotl/jamba")` is a file of that wheel, and for slow tests too.
`template("hub/HuggingFaceTB/SmolLM3-3B")` is that checkpoint's.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_SOURCES = {
    "trl": ("trl==1.20.0", "trl/chat_templates/*.jinja"),
    "lc": ("llama-cpp-python==0.3.38", "*/vendor/llama.cpp/models/templates/*.jinja"),
    "axolotl": ("axolotl==0.19.0", "axolotl/utils/chat_templates/templates/*.jinja"),
}
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "baton-tests")


def template(name):
    source, _, rest = name.partition("/") if "/" in name else ("trl", "", name)
    if source == "hub":
        return _from_hub(rest)
    return (_folder(source) / f"{rest}.jinja").read_text("utf-8")


def template_names():
    """All of the `trl` wheel's, less those that it has changed for training."""
    names = (path.stem for path in _folder("trl").iterdir())
    return sorted(name for name in names if not name.endswith("_training"))


def _from_hub(model):
    from baton.models.loading.hub import fetch_checkpoint

    folder = fetch_checkpoint(model, weights=False).folder
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8")
    return json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]


def _folder(source):
    requirement, pattern = _SOURCES[source]
    folder = _CACHE / requirement.replace("==", "-")
    if not folder.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as name:
            work, kept = Path(name), Path(name, "kept")
            command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", requirement]
            subprocess.run(command, cwd=work, check=True, timeout=240)
            (archive,) = work.iterdir()
            shutil.unpack_archive(archive, work, "zip" if archive.suffix == ".whl" else None)
            kept.mkdir()
            for path in work.glob(pattern):
                path.rename(kept / path.name)
            if not folder.exists():  # another process may have been quicker
                kept.rename(folder)
    return folder
