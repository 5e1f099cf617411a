"""Turns vLLM's options into the words and variables for `baton up`."""

import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from baton.proto.errors import SetupError
from baton.serve import vllm_flags
from baton.serve.command_line import Options, read_options
from baton.serve.values import TRANSLATORS, Ignored, lora_modules
from baton.services.common.flags import variable

_VARIABLES = {"hf-token": "HF_TOKEN", "download-dir": "HF_HUB_CACHE"}
_LAYOUT = ("prefill", "decode", "both")


@dataclass
class Launch:
    words: list[str] = field(default_factory=list)  # for `baton up`
    variables: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # a line for each difference from vLLM


def translate(words: Sequence[str], own: Mapping[str, bool]) -> Launch:
    """Translates the words after `baton serve` into a launch of `baton up`.

    `own` has the flags of `baton up`, and for each whether it takes a value.
    """
    known = {*own, *TRANSLATORS, *_VARIABLES, *vllm_flags.literal_names()}
    known |= {"model", "config"}
    options, launch = read_options(words, known), Launch()
    models = options.pop("")

    def value_of(name: str) -> str:
        """A flag's one value. Any word after that can only be the model."""
        if not options[name]:
            raise SetupError(f"--{name} needs a value")
        models.extend(options[name][1:])
        return options[name][0]

    def own_words(name: str, values: list[str]) -> Iterator[str | Ignored]:
        if name == "api-key":
            yield from (f"--api-key={key}" for key in values or [""])
        elif name in ("served-model-name", "allowed-media-domains"):
            yield f"--{name}={','.join(values)}"
        elif name == "lora-modules":
            yield f"--{name}={lora_modules(values)}"
        elif name in _VARIABLES:
            launch.variables[_VARIABLES[name]] = value_of(name)
        elif name in TRANSLATORS:
            yield from TRANSLATORS[name](name, value_of(name))
        elif own.get(name):
            yield f"--{name}={value_of(name)}"
        elif name in own:
            models.extend(values)
            yield f"--{name}"
        else:
            yield _lacked(name, known)

    replicas = value_of("data-parallel-size") if "data-parallel-size" in options else "1"
    named = [value_of("model")] if "model" in options else []
    for name, values in options.items():
        for word in () if name in ("model", "data-parallel-size") else own_words(name, values):
            if isinstance(word, Ignored):
                part = word.part and f"{word.part} in "
                launch.notes.append(f"ignoring {part}--{name}: {word.reason}")
            else:
                launch.words.append(word)
    if len(models := models or named) != 1:
        raise SetupError("name one model, right after `baton serve` or with --model")
    if not _is_given("host", options):
        launch.notes.append("listening on loopback: for every address, pass --host 0.0.0.0")
    launch.words += [*_layout(options, replicas), "--", *models]
    return launch


def _lacked(name: str, known: set[str]) -> Ignored:
    """Why a flag that Baton lacks cannot matter. Raises SetupError if it can."""
    plain = name.removeprefix("no-")
    if why := vllm_flags.reason(vllm_flags.IGNORED, plain):
        return Ignored(why)
    if why := vllm_flags.reason(vllm_flags.REFUSED, plain):
        if plain != name:
            return Ignored("Baton never does that")
        raise SetupError(f"--{name} is not supported: {why}")
    nearest = "".join(f"; the nearest is --{x}" for x in difflib.get_close_matches(name, known, 1))
    raise SetupError(f"--{name} is not supported, and might change the answers{nearest}")


def _layout(options: Options, replicas: str) -> list[str]:
    """The flags that choose the workers. vLLM's one engine is a `both` worker on the same cards.

    Replicas that share no experts become separate workers, so that one's death spares the others.
    """
    size = [f"--data-parallel-size={replicas}"] if "data-parallel-size" in options else []
    if any(_is_given(role, options) for role in _LAYOUT):
        return size
    if _is_given("enable-expert-parallel", options):
        return ["--both=1", *size]
    return [f"--both={replicas}"]


def _is_given(name: str, options: Options) -> bool:
    return name in options or bool(os.environ.get(variable(name)))
