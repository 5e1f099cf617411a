"""vLLM's flags whose names or values Baton spells otherwise."""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from baton.proto.errors import SetupError
from baton.serve.command_line import json_object


class Ignored(NamedTuple):
    reason: str
    part: str = ""  # of the flag, if not all of it


# Takes a flag's name and value, and yields Baton's words in their place.
Translator = Callable[[str, str], Iterator[str | Ignored]]

_DETECTED = Ignored("Baton tells that from the checkpoint")
_METHODS = {"ngram": "ngram", "ngram_gpu": "ngram", "eagle": "eagle", "eagle3": "eagle"}
_METHODS |= {"draft_model": "draft", "mlp_speculator": "mlp"}


def _renamed(own: str) -> Translator:
    return lambda _, value: iter([f"--{own}={value}"])


def _respelled(**own: str) -> Translator:
    """A translator for a flag of Baton's that has other words for some values."""
    return lambda name, value: iter([f"--{name}={own.get(value, value)}"])


def _choice(taken: str, detected: str, otherwise: str) -> Translator:
    """Passes the values `taken` on, ignores those `detected`, and refuses the rest."""

    def translate(name: str, value: str) -> Iterator[str | Ignored]:
        if value not in (taken + " " + detected).split():
            raise SetupError(f"--{name} {value} is not supported: {otherwise}")
        yield f"--{name}={value}" if value in taken.split() else _DETECTED

    return translate


def _count(name: str, value: str) -> Iterator[str | Ignored]:
    """Translates a flag that takes a count. As in vLLM, 8k is 8,000 and 8K is 8,192."""
    if name == "max-model-len" and value.lower() in ("auto", "-1"):
        yield Ignored("Baton serves the longest context that fits by default")
        return
    if match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kKmM])", value):
        unit = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]]
        value = str(round(float(match[1]) * unit))
    yield f"--{name}={value}"


def _block_size(name: str, value: str) -> Iterator[str | Ignored]:
    too_small = value in ("1", "2", "4", "8")
    yield Ignored("Baton's smallest block has 16 tokens") if too_small else f"--{name}={value}"


def _speculation(name: str, value: str) -> Iterator[str | Ignored]:
    """Translates a speculative config, leaving out what Baton lacks: that changes no output."""
    config = json_object(name, value)
    model, tokens = config.pop("model", None), config.pop("num_speculative_tokens", None)
    method = str(config.pop("method", None) or ("ngram" if model in ("ngram", "[ngram]") else ""))
    own = "mtp" if method.endswith("mtp") else _METHODS.get(method)
    if method and not own:
        yield Ignored(f"Baton lacks the method {method}, and speculates as it does by default")
        return
    if own:
        yield f"--speculate={own}"
    if model and own not in ("ngram", "mtp"):
        yield f"--draft-model={model}"
    if tokens is not None:
        yield f"--draft-tokens={tokens}"
    if config:
        yield Ignored("Baton tunes its drafts by itself", ", ".join(config))


def lora_modules(values: list[str]) -> str:
    """Joins vLLM's --lora-modules into one list. Each is NAME=PATH, or a JSON object of the two."""
    named = []
    for value in values:
        if value.startswith("{"):
            entry = json_object("lora-modules", value)
            if not {"name", "path"} <= entry.keys():
                raise SetupError(f"--lora-modules needs a name and a path: {json.dumps(entry)}")
            value = f"{entry['name']}={entry['path']}"
        named.append(value)
    return ",".join(named)


_POOLING = "Baton generates, embeds, classifies and scores, as the checkpoint allows"
TRANSLATORS: dict[str, Translator] = {
    "api-server-count": _renamed("gateways"),
    "block-size": _block_size,
    "convert": _choice("", "auto none embed classify reward", _POOLING),
    "dtype": _respelled(half="float16", float="float32"),
    "kv-cache-dtype": _respelled(fp8_e4m3="fp8", bfloat16="auto", float16="auto"),
    "kv-offloading-size": _renamed("host-cache-gb"),
    "load-format": _choice(
        "auto dummy",
        "safetensors fastsafetensors runai_streamer instanttensor pt mistral gguf bitsandbytes",
        "Baton reads safetensors, PyTorch and GGUF files",
    ),
    "max-model-len": _count,
    "max-num-batched-tokens": _count,
    "model-impl": _respelled(vllm="baton"),
    "num-gpu-blocks-override": _renamed("num-blocks"),
    "quantization": _choice(
        "fp8 bitsandbytes",
        """awq awq_marlin gptq gptq_marlin moe_wna16 compressed-tensors mxfp4 gguf quark
        modelopt modelopt_fp4 modelopt_mixed petit_nvfp4""",
        "use --quantization fp8 or bitsandbytes, or a checkpoint that docs/quantization.md lists",
    ),
    "runner": _choice("", "auto generate pooling", _POOLING),
    "shutdown-timeout": _renamed("drain-timeout"),
    "speculative-config": _speculation,
    "task": _choice("", "auto generate embed embedding classify score reward", _POOLING),
    "tokenizer-mode": _choice(
        "", "auto hf slow mistral", "leave it out, and give --chat-template if the model has none"
    ),
}
