"""Maps a checkpoint's `model_type` to its family. Importing this does not import torch."""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import AutoConfig

from baton.models.families import (
    gemma,
    gpt2,
    granite,
    llama,
    mamba2,
    megatron,
    mistral,
    opt,
    phi3,
    qwen,
)
from baton.models.loading.config_files import read_config
from baton.models.quantization.formats import read_quantization
from baton.models.spec import ModelSpec
from baton.proto.errors import SetupError

if TYPE_CHECKING:
    from baton.models.layers.loader import Loader
    from baton.models.model import Model

# Each takes transformers' config of the text model, and refuses any switch that it cannot follow.
FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "bamba": mamba2.bamba,
    "bloom": megatron.bloom,
    "falcon": megatron.falcon,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3_text,
    "gpt2": gpt2.gpt2,
    "gpt_neox": megatron.gpt_neox,
    "granite": granite.granite,
    "llama": llama.llama,
    "mamba2": mamba2.mamba2,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "opt": opt.opt,
    "phi3": phi3.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
}
# Their makers' checkpoints still point to code that has since become part of transformers.
_ADOPTED_CODE = {"phi3": "Phi3ForCausalLM", "falcon": "FalconForCausalLM"}


def load_spec(folder: Path) -> ModelSpec:
    """Reads a checkpoint's config. Raises SetupError for a model that Baton cannot run."""
    raw = read_config(folder)
    _refuse_unsupported(raw)
    quantization = read_quantization(raw)
    try:
        if (raw.get("rope_scaling") or {}).get("type") == "su":  # transformers 5.17 trips on it
            raw["rope_scaling"]["type"] = "longrope"
        whole = AutoConfig.for_model(**raw)
        text = whole.get_text_config()
        _refuse_bidirectional(text)
        return replace(
            FAMILIES[whole.model_type](text),
            tied_embeddings=whole.tie_word_embeddings,
            eos_ids=_eos_ids(folder, whole, text),
            dtype=str(whole.dtype or "float32").removeprefix("torch."),
            quantization=quantization,
        )
    except SetupError:
        raise
    except Exception as error:  # transformers' validation raises many types
        raise SetupError(f"{folder / 'config.json'} is not valid: {error}") from error


def build_model(load: "Loader", spec: ModelSpec, context: int) -> "Model":
    """Loads this rank's part of the model, for sequences of up to `context` tokens."""
    model: Model = pkgutil.resolve_name(spec.implementation)(load, spec, context)
    return model


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    family, code = str(raw.get("model_type")), raw.get("auto_map")
    name = isinstance(code, dict) and (code.get("AutoModelForCausalLM") or code.get("AutoModel"))
    if name and str(name).rpartition(".")[2] != _ADOPTED_CODE.get(family):
        raise SetupError(f"the model needs remote code ({name}), which Baton never runs")
    if family not in FAMILIES:
        raise SetupError(f"the model type {family!r} is not supported, only {', '.join(FAMILIES)}")
    task = r"\w+For(?!CausalLM|ConditionalGeneration)[A-Z]\w+"
    if other := re.search(task, str(raw.get("architectures"))):
        raise SetupError(f"the architecture {other[0]} is not supported: it generates no text")


def _refuse_bidirectional(config: Any) -> None:
    for name, causal in (("is_causal", True), ("use_bidirectional_attention", False)):
        if getattr(config, name, None) not in (None, causal):
            raise SetupError(f"{name} {not causal} is not supported: attention is causal")


def _eos_ids(folder: Path, whole: Any, text: Any) -> tuple[int, ...]:
    named = [getattr(config, "eos_token_id", None) for config in (whole, text)]
    if (folder / "generation_config.json").exists():
        named.append(read_config(folder, "generation_config.json").get("eos_token_id"))
    ids = {each for entry in named for each in (entry if isinstance(entry, list) else [entry])}
    return tuple(sorted(each for each in ids if each is not None and 0 <= each < text.vocab_size))
