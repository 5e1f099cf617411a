"""Reads a command line in vLLM's syntax, with the YAML file that its --config names."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from baton.proto.errors import SetupError

Options = dict[str, list[str]]  # by a flag's long name without its dashes; "" has the first words

_SHORT = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "dcp": "decode-context-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "ep": "enable-expert-parallel",
    "q": "quantization",
    "sc": "speculative-config",
    "cc": "compilation-config",
    "ac": "attention-config",
    "asc": "api-server-count",
    "n": "nnodes",
    "r": "node-rank",
}
_FLAG = re.compile(r"(--?)([a-zA-Z][\w-]*)((?:\.[\w-]+)*)(?:=(.*))?", re.DOTALL)


def read_options(words: Sequence[str], known: Collection[str]) -> Options:
    """The options in `words`, over those of --config. A name may abbreviate one of `known`."""
    options = _parse(words, known)
    if "config" not in options:
        return options
    file, *positional = options.pop("config") or [""]
    options[""] += positional
    defaults = _parse(list(_words_in(Path(file))), known)
    kept = {name: values for name, values in defaults.items() if _opposite(name) not in options}
    return kept | options


def json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise SetupError(f"--{name} takes a JSON object: {error}") from error
    if not isinstance(value, dict):
        raise SetupError(f"--{name} takes a JSON object")
    return value


def _parse(words: Sequence[str], known: Collection[str]) -> Options:
    flags: list[tuple[str, str, list[str]]] = [("", "", [])]  # name, dotted path, values
    for word in words:
        if re.fullmatch(r"-O[0-3]?", word):
            word = "--optimization-level"
        if match := _FLAG.fullmatch(word):
            dashes, name, path, value = match.groups()
            name = _SHORT.get(name, name) if dashes == "-" else _whole_name(name, known)
            flags.append((name, path, [] if value is None else [value]))
        else:
            flags[-1][2].append(word)
    options: Options = {}
    for name, path, values in flags:
        options.pop(_opposite(name), None)
        if path:
            values = [_with_member(name, options.get(name, ["{}"])[0], path, values)]
        # As under `baton up`, every key counts. For any other flag, the last one does.
        options[name] = options.get(name, []) + values if name == "api-key" else values
    return options


def _whole_name(name: str, known: Collection[str]) -> str:
    name = name.replace("_", "-")
    longer = [each for each in known if each.startswith(name)]
    return longer[0] if len(longer) == 1 else name


def _opposite(name: str) -> str:
    return name.removeprefix("no-") if name.startswith("no-") else f"no-{name}"


def _with_member(name: str, text: str, path: str, values: list[str]) -> str:
    """The JSON object `text`, with the member that `--name.a.b VALUE` sets."""
    if len(values) != 1:
        raise SetupError(f"--{name}{path} takes one value")
    whole = inner = json_object(name, text)
    *outer, last = path[1:].split(".")
    for key in outer:
        if not isinstance(inner := inner.setdefault(key, {}), dict):
            raise SetupError(f"--{name}{path} needs {key} to be an object")
    try:
        inner[last] = json.loads({"True": "true", "False": "false"}.get(values[0], values[0]))
    except ValueError:
        inner[last] = values[0]
    return json.dumps(whole)


def _words_in(file: Path) -> Iterator[str]:
    try:
        config = yaml.safe_load(file.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"cannot read --config {file}: {error}") from error
    if not isinstance(config, dict):
        raise SetupError(f"--config {file} must hold lines such as `max-model-len: 8k`")
    for key, value in config.items():
        name = str(key).replace("_", "-")
        if isinstance(value, bool) and "." not in name:
            yield f"--{name if value else _opposite(name)}"
        elif isinstance(value, list):
            yield from (f"--{key}", *map(_word, value))
        elif value is not None:
            yield f"--{key}={_word(value)}"


def _word(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)
