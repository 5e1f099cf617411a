"""Maps a checkpoint's `model_type` to its family. Importing this does not import torch."""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import AutoConfig, __version__

from baton.models.fallback.spec import causal_lm_class, fallback_spec
from baton.models.families import (
    baichuan,
    chatglm,
    cohere,
    deepseek,
    encoder_decoder,
    gemma,
    gemma4,
    glm4,
    glm4v,
    gpt2,
    gpt_oss,
    granite,
    idefics3,
    internlm2,
    llama,
    llama4,
    llava,
    mamba,
    mamba2,
    megatron,
    minicpm,
    minimax,
    mistral,
    mllama,
    mpt,
    nemotron_h,
    opt,
    phi,
    phi3,
    qwen,
    qwen1,
    qwen2_audio,
    qwen3_5,
    qwen_vl,
    unadopted,
)
from baton.models.families.encoders import encoder_family
from baton.models.loading.config_files import config_file, read_config
from baton.models.loading.remote_code import code_digest
from baton.models.quantization.formats import read_quantization
from baton.models.spec import ModelSpec
from baton.models.towers.registry import tower_of
from baton.proto.errors import SetupError

if TYPE_CHECKING:
    from baton.models.layers.loader import Loader
    from baton.models.model import Model

# Each takes transformers' config of the text model, and refuses any switch that it cannot follow.
FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "aquila": llama.llama,
    "baichuan": baichuan.baichuan,
    "bamba": mamba2.bamba,
    "bart": encoder_decoder.bart,
    "bloom": megatron.bloom,
    "chatglm": chatglm.chatglm,
    "cohere": cohere.cohere,
    "cohere2": cohere.cohere2,
    "deepseek_v2": deepseek.deepseek_v2,
    "deepseek_v3": deepseek.deepseek_v3,
    "deepseek_v32": deepseek.deepseek_v32,
    "falcon": megatron.falcon,
    "falcon_mamba": mamba.falcon_mamba,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3_text,
    "gemma4": gemma4.gemma4,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4,
    "glm4": glm4.glm4,
    "glm4_moe": glm4.glm4_moe,
    "glm4_moe_lite": deepseek.deepseek_v3,
    "glm4v": glm4v.glm4v,
    "glm4v_moe": glm4v.glm4v_moe,
    "glm_moe_dsa": deepseek.glm_moe_dsa,
    "gpt2": gpt2.gpt2,
    "gpt_bigcode": gpt2.gpt_bigcode,
    "gpt_neox": megatron.gpt_neox,
    "gpt_oss": gpt_oss.gpt_oss,
    "gptj": gpt2.gptj,
    "granite": granite.granite,
    "granitemoe": granite.granitemoe,
    "granitemoehybrid": mamba2.granitemoehybrid,
    "granitemoeshared": granite.granitemoeshared,
    "idefics3": idefics3.idefics3,
    "internlm2": internlm2.internlm2,
    "internvl": llava.llava,
    "jamba": mamba.jamba,
    "llama": llama.llama,
    "llama4": llama4.llama4,
    "llama4_text": llama4.llama4,
    "llava": llava.llava,
    "llava_next": llava.llava,
    "mamba": mamba.mamba,
    "mamba2": mamba2.mamba2,
    "minicpm": minicpm.minicpm,
    "minimax_m2": minimax.minimax_m2,
    "ministral": mistral.mistral,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "mistral3": llava.llava,
    "mixtral": mistral.mixtral,
    "mllama": mllama.mllama,
    "mpt": mpt.mpt,
    "nemotron_h": nemotron_h.nemotron_h,
    "opt": opt.opt,
    "phi": phi.phi,
    "phi3": phi3.phi3,
    "qwen": qwen1.qwen,
    "qwen2": qwen.qwen2,
    "qwen2_5_vl": qwen_vl.qwen2_vl,
    "qwen2_audio": qwen2_audio.qwen2_audio,
    "qwen2_moe": qwen.qwen2_moe,
    "qwen2_vl": qwen_vl.qwen2_vl,
    "qwen3": qwen.qwen3,
    "qwen3_5": qwen3_5.qwen3_5,
    "qwen3_5_moe": qwen3_5.qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen3_5.qwen3_next,
    "qwen3_vl": qwen_vl.qwen3_vl,
    "qwen3_vl_moe": qwen_vl.qwen3_vl_moe,
    "t5": encoder_decoder.t5,
    "whisper": encoder_decoder.whisper,
}
# The checkpoints of these families still name code that transformers has since adopted.
_ADOPTED_CODE = (
    "cohere",
    "deepseek_v2",
    "deepseek_v3",
    "falcon",
    "jamba",
    "minimax_m2",
    "nemotron_h",
    "phi",
    "phi3",
)
# The heads that load, by the ends of architectures' names. An encoder's pretraining one is unused.
_GENERATING, _PRETRAINING = ("CausalLM", "ConditionalGeneration"), ("MaskedLM", "PreTraining")
_CLASSIFYING = ("SequenceClassification", "TokenClassification")


def load_spec(folder: Path, model_impl: str = "auto", trust_remote_code: bool = False) -> ModelSpec:
    """Reads a checkpoint's config. Raises SetupError for a model that Baton cannot run.

    A model with no family, or with code of its own, falls back to the code of transformers.
    """
    raw = deepseek.without_kimis_names(read_config(folder))
    replaced = "" if model_impl == "transformers" else unadopted.model_type(raw, _own_class(raw))
    runs_own_code = not replaced and _runs_own_code(raw, model_impl, trust_remote_code)
    family = None if runs_own_code else _family(raw, replaced, model_impl)
    heads = _GENERATING + (_CLASSIFYING if family else ())
    heads += _PRETRAINING if encoder_family(raw) else ()
    if other := re.search(rf"\w+For(?!{'|'.join(heads)})[A-Z]\w+", str(raw.get("architectures"))):
        why = "Baton has no such task" if family else "without a family, it must generate text"
        raise SetupError(f"the architecture {other[0]} is not supported: {why}")
    quantization = read_quantization(raw)
    try:
        if (raw.get("rope_scaling") or {}).get("type") == "su":  # transformers 5.17 trips on it
            raw["rope_scaling"]["type"] = "longrope"
        if runs_own_code:
            whole = AutoConfig.from_pretrained(folder, trust_remote_code=True)
        elif replaced:
            whole = unadopted.read(raw, replaced)
        else:
            whole = AutoConfig.for_model(**raw)
        text = whole.get_text_config()
        _refuse_bidirectional(text)
        digest = code_digest(folder) if runs_own_code else ""
        return replace(
            family(text) if family else fallback_spec(whole, digest),
            tied_embeddings=getattr(whole, "tie_word_embeddings", False),
            eos_ids=_eos_ids(folder, whole, text),
            dtype=str(whole.dtype or text.dtype or "float32").removeprefix("torch."),
            quantization=quantization,
            tower=tower_of(whole) if family else None,
        )
    except SetupError:
        raise
    except Exception as error:  # transformers' validation raises many types
        raise SetupError(f"{config_file(folder)} is not valid: {error}") from error


def build_model(load: "Loader", spec: ModelSpec, context: int) -> "Model":
    """Loads this rank's part of the model, for sequences of up to `context` tokens."""
    model: Model = pkgutil.resolve_name(spec.implementation)(load, spec, context)
    return model


def _own_class(raw: dict[str, Any]) -> str:
    """The class in a checkpoint's own code that its config names, as "module.Class", or ""."""
    code = raw.get("auto_map")
    name = isinstance(code, dict) and (code.get("AutoModelForCausalLM") or code.get("AutoModel"))
    return str(name or "")


def _runs_own_code(raw: dict[str, Any], model_impl: str, is_trusted: bool) -> bool:
    """True if the checkpoint needs its own Python files. Raises SetupError if they may not run."""
    model_type, name = str(raw.get("model_type")), _own_class(raw)
    if not name:
        return False
    # Some variants of our families change the code and keep the name, such as to attend both ways.
    may_be_adopted = model_type in _ADOPTED_CODE or model_type not in FAMILIES
    if may_be_adopted and name.rpartition(".")[2] == causal_lm_class(model_type):
        return False
    if not is_trusted:
        raise SetupError(
            f"the model needs remote code ({name}): read it, then pass --trust-remote-code"
        )
    if model_impl == "baton":
        raise SetupError(f"the model needs remote code ({name}), and --model-impl is baton")
    if not raw["auto_map"].get("AutoModelForCausalLM"):
        raise SetupError(f"the remote code ({name}) is not supported: it generates no text")
    return True


def _family(
    raw: dict[str, Any], replaced: str, model_impl: str
) -> Callable[[Any], ModelSpec] | None:
    """The family that runs a config.json, or None if the code of transformers is to."""
    model_type = replaced or str(raw.get("model_type"))
    if encoder := encoder_family(raw):
        if model_impl == "transformers":
            raise SetupError(f"--model-impl transformers runs only decoders, not {model_type}")
        return encoder
    if model_type in FAMILIES and model_impl != "transformers":
        return FAMILIES[model_type]
    refused = f"the model type {model_type!r} is not supported"
    if model_impl == "baton":
        raise SetupError(f"{refused} with --model-impl baton, only {', '.join(FAMILIES)}")
    if not causal_lm_class(model_type):
        raise SetupError(f"{refused}: transformers {__version__} has no causal LM for it")
    return None


def _refuse_bidirectional(config: Any) -> None:
    # With "vision", only an image's tokens attend both ways.
    for name, causal in (
        ("use_bidirectional_attention", (False, "vision")),
        ("is_causal", (True,)),
    ):
        if (value := getattr(config, name, None)) not in (None, *causal):
            raise SetupError(f"{name} {value} is not supported: attention is causal")


def _eos_ids(folder: Path, whole: Any, text: Any) -> tuple[int, ...]:
    named = [getattr(config, "eos_token_id", None) for config in (whole, text)]
    if (folder / "generation_config.json").exists():
        named.append(read_config(folder, "generation_config.json").get("eos_token_id"))
    ids = {each for entry in named for each in (entry if isinstance(entry, list) else [entry])}
    return tuple(sorted(each for each in ids if each is not None and 0 <= each < text.vocab_size))
