"""Reads the configs of families whose checkpoints name their makers' code, without that code.

transformers has none of them but MPT, whose class there ignores some switches. Each is read as a
`LlamaConfig` that also has the family's own keys.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import AutoConfig


class _Format(NamedTuple):
    classes: tuple[str, ...]  # in the makers' code
    defaults: Mapping[str, object] = {}  # theirs, for keys that Llama lacks or defaults otherwise
    renamed: Mapping[str, str] = {}  # from Llama's key to theirs


_NO_IDS = {"bos_token_id": None, "eos_token_id": None}
_FORMATS = {
    "aquila": _Format(("AquilaForCausalLM",)),
    "baichuan": _Format(
        ("BaichuanForCausalLM", "BaiChuanForCausalLM"),
        {"max_position_embeddings": 0, "model_max_length": 4096},
    ),
    "chatglm": _Format(
        ("ChatGLMForConditionalGeneration",),
        _NO_IDS
        | {"layernorm_epsilon": 1e-5, "rope_ratio": 1, "quantization_bit": 0}
        | dict.fromkeys(("pre_seq_len", "vision_config"))
        | dict.fromkeys(("rmsnorm", "post_layer_norm"), True)
        | dict.fromkeys(("add_bias_linear", "add_qkv_bias", "multi_query_attention"), False)
        | {"position_encoding_2d": False, "apply_residual_connection_post_layernorm": False},
        {
            "vocab_size": "padded_vocab_size",
            "num_hidden_layers": "num_layers",
            "intermediate_size": "ffn_hidden_size",
            "head_dim": "kv_channels",
            "max_position_embeddings": "seq_length",
            "rms_norm_eps": "layernorm_epsilon",
        },
    ),
    "internlm2": _Format(("InternLM2ForCausalLM",), {"bias": True}),
    "minicpm": _Format(
        ("MiniCPMForCausalLM",),
        {"tie_word_embeddings": True, "num_experts": 0, "sparse_config": None, "qk_norm": False}
        | dict.fromkeys(("scale_emb", "scale_depth", "dim_model_base"), 1),
    ),
    "mpt": _Format(
        ("MPTForCausalLM",),
        _NO_IDS
        | {"tie_word_embeddings": True, "no_bias": True, "expansion_ratio": 4}
        | {"norm_type": "layernorm", "layer_norm_epsilon": 1e-5}
        | {"attn_config": {}, "ffn_config": {}}
        | dict.fromkeys(("logit_scale", "final_logit_softcapping", "block_overrides")),
        {
            "hidden_size": "d_model",
            "num_hidden_layers": "n_layers",
            "num_attention_heads": "n_heads",
            "max_position_embeddings": "max_seq_len",
        },
    ),
    "qwen": _Format(
        ("QWenLMHeadModel",),
        _NO_IDS
        | {"no_bias": True, "scale_attn_weights": True, "visual": None, "audio": None}
        | {"rotary_emb_base": 10_000, "rotary_pct": 1},
        {
            "head_dim": "kv_channels",
            "max_position_embeddings": "seq_length",
            "rms_norm_eps": "layer_norm_epsilon",
        },
    ),
}


def model_type(raw: dict[str, Any], code: str) -> str:
    """The family of config.json `raw`, which names the class `code`, or "" if it is none of these.

    The class decides, because MiniCPM's config has no `model_type`, and Aquila's may say "llama".
    """
    if not code and str(raw.get("model_type")) in _FORMATS:
        return str(raw["model_type"])
    named = [code.rpartition(".")[2]] if code else raw.get("architectures") or ()
    return next((name for name, each in _FORMATS.items() if {*each.classes} & {*named}), "")


def read(raw: dict[str, Any], model_type: str) -> Any:
    _, defaults, renamed = _FORMATS[model_type]
    fields = {**defaults, **raw}
    fields |= {llamas: fields[own] for llamas, own in renamed.items() if own in fields}
    config: Any = AutoConfig.for_model(**fields | {"model_type": "llama"})
    config.model_type = model_type
    return config
