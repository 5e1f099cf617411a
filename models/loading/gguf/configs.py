"""Writes a GGUF file's metadata as the config.json of the same model.

GGUF leaves out what llama.cpp takes for granted in each architecture, so that is stated here.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from baton.models.loading.gguf.header import Header
from baton.models.loading.gguf.keys import Keys
from baton.models.quantization.ggml_types import FLOATS
from baton.proto.errors import SetupError

Config = dict[str, Any]

_MOST_LAYERS = 1024
_LAST_TOKEN_POOLING = 3


def read_model_config(header: Header) -> Config:
    architecture = Keys(header, "general").get("architecture", str)
    if architecture not in _ARCHITECTURES:
        raise SetupError(
            f"the architecture {architecture!r:.80} of {header.name} is not supported in GGUF, "
            f"only {', '.join(_ARCHITECTURES)}"
        )
    keys = Keys(header, architecture)
    keys.require("attention.causal", True)
    keys.require("pooling_type", 0, _LAST_TOKEN_POOLING)
    return _ARCHITECTURES[architecture](keys) | _number_types(header)


def _number_types(header: Header) -> Config:
    layers, tables = Counter[str](), Counter[str]()
    for name, tensor in header.tensors.items():
        (layers if name.startswith("blk.") else tables)[tensor.type.name] += tensor.weights
    ((most, _),) = (layers + tables).most_common(1)
    config: Config = {"dtype": FLOATS.get(most, "bfloat16")}
    if (layers + tables).keys() - FLOATS.keys():
        config["quantization_config"] = {"quant_method": "gguf", "weights": dict(layers)}
    return config


def _common(keys: Keys) -> Config:
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_dim = keys.count("attention.key_length", max(hidden // heads, 1))
    keys.require("attention.value_length", head_dim)
    # Layers for multi-token prediction come last, and are not loaded.
    layers = keys.count("block_count") - keys.get("nextn_predict_layers", int, 0)
    if not 0 < layers <= _MOST_LAYERS:
        raise keys.refusal("block_count", f"at most {_MOST_LAYERS} layers are")
    return {
        "vocab_size": keys.shape("token_embd.weight")[0],
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": keys.count("context_length"),
        "tie_word_embeddings": not keys.has_tensor("output.weight"),
    }


def _decoder(keys: Keys, model_type: str, epsilon: str = "rms_norm_eps") -> Config:
    config = _common(keys) | {"model_type": model_type}
    key = "layer_norm_rms_epsilon" if epsilon == "rms_norm_eps" else "layer_norm_epsilon"
    config[epsilon] = keys.get(f"attention.{key}", float)
    heads = config["num_attention_heads"]
    config["num_key_value_heads"] = keys.count("attention.head_count_kv", heads)
    if inner := keys.get("feed_forward_length", int, 0):  # a model with experts may have none
        config["intermediate_size"] = inner
    biases = (name.endswith(("attn_q.bias", "attn_qkv.bias")) for name in keys.header.tensors)
    return config | {"attention_bias": any(biases), "rope_parameters": _rope(keys, config)}


def _rope(keys: Keys, config: Config) -> Config:
    head_dim, context = config["head_dim"], config["max_position_embeddings"]
    rope: Config = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", float, 1e4)}
    if (rotating := keys.count("rope.dimension_count", head_dim)) != head_dim:
        rope["partial_rotary_factor"] = rotating / head_dim
    original = keys.count("rope.scaling.original_context_length", context)
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0)) or 1.0
    kind = keys.get("rope.scaling.type", str, "linear")
    keys.require("rope.scaling.type", "none", "linear", "yarn", "longrope")
    scales = kind in ("linear", "yarn") and factor != 1

    # Llama 3's scaling is stored as a divisor for each frequency. That is LongRoPE with one table.
    if keys.has_tensor("rope_freqs.weight"):
        short = long = keys.vector("rope_freqs.weight", rotating // 2)
        original = context
    elif keys.has_tensor("rope_factors_long.weight"):
        short, long = (
            keys.vector(f"rope_factors_{each}.weight", rotating // 2) for each in ("short", "long")
        )
    else:
        keys.require("rope.scaling.attn_factor", 1)
        if scales and kind == "yarn":
            rope |= {"original_max_position_embeddings": original, **_yarn(keys)}
        return rope | {"rope_type": kind, "factor": factor} if scales else rope
    if scales:
        raise keys.refusal("rope.scaling.type", "the file also scales each frequency")
    return rope | {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "factor": context / original,
        "original_max_position_embeddings": original,
        "attention_factor": keys.get("rope.scaling.attn_factor", float, 1.0),
    }


def _yarn(keys: Keys) -> Config:
    keys.require("rope.scaling.yarn_ext_factor", 1)
    names = {
        "beta_fast": "yarn_beta_fast",
        "beta_slow": "yarn_beta_slow",
        "attention_factor": "yarn_attn_factor",
        "mscale_all_dim": "yarn_log_multiplier",
    }
    given = {name: keys.get(f"rope.scaling.{key}", float, 0) for name, key in names.items()}
    yarn = {name: value for name, value in given.items() if value}
    return yarn | {"mscale": 1.0} if "mscale_all_dim" in yarn else yarn


def _windows(keys: Keys, config: Config, period: int) -> Config:
    """The config keys for sliding windows.

    Unless the file says otherwise, the last layer of each `period` has no window.
    """
    layers, key = config["num_hidden_layers"], "attention.sliding_window_pattern"
    window = keys.get("attention.sliding_window", int, 0)
    if isinstance(keys.raw(key), list):
        slides = _by_layer(keys, key, layers)
    else:
        period = keys.count(key, period)
        slides = [(layer + 1) % period for layer in range(layers)]
    kinds = ["sliding_attention" if each and window else "full_attention" for each in slides]
    return {"layer_types": kinds, "sliding_window": window or config["max_position_embeddings"]}


def _by_layer(keys: Keys, name: str, layers: int) -> list[int]:
    """A key that has one value for all layers, or one for each."""
    if not isinstance(given := keys.raw(name), list):
        return [keys.count(name)] * layers
    if len(given) < layers or not all(isinstance(each, int) for each in given):
        raise keys.refusal(name, f"it must have an integer for each of {layers} layers")
    return given[:layers]


def _experts(keys: Keys, count: str = "num_local_experts") -> Config:
    return {
        count: keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
    }


def _llama(keys: Keys) -> Config:
    """The config of Llama, Mistral or Mixtral."""
    if keys.get("expert_count", int, 0):
        return _decoder(keys, "mixtral") | _experts(keys) | {"sliding_window": None}
    return _decoder(keys, "llama") | {"mlp_bias": keys.has_tensor("blk.0.ffn_up.bias")}


def _mistral3(keys: Keys) -> Config:
    if not (beta := keys.get("attention.temperature_scale", float, 0)):
        return _llama(keys)
    config = _decoder(keys, "ministral3")
    length = keys.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    growth = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": length}
    return config | {"rope_parameters": config["rope_parameters"] | growth, "sliding_window": None}


def _qwen_moe(keys: Keys, model_type: str) -> Config:
    config = _decoder(keys, model_type) | _experts(keys, "num_experts")
    # The first files of Qwen 1.5 have no keys for these sizes.
    config["moe_intermediate_size"] = keys.shape("blk.0.ffn_down_exps.weight")[-1]
    if keys.has_tensor(shared := "blk.0.ffn_down_shexp.weight"):
        config["shared_expert_intermediate_size"] = keys.shape(shared)[-1]
    return config | {"norm_topk_prob": model_type != "qwen2_moe"}


def _qwen3_5(keys: Keys) -> Config:
    """The config of Qwen3.5, or of Qwen3-Next, whose projections GGUF stores much alike."""
    has_experts = keys.get("expert_count", int, 0)
    config = _qwen_moe(keys, "qwen3_5_moe_text") if has_experts else _decoder(keys, "qwen3_5_text")
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    layers, heads = range(config["num_hidden_layers"]), keys.count("ssm.time_step_rank")
    are_recurrent = (keys.has_tensor(f"blk.{layer}.ssm_a") for layer in layers)
    return config | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in are_recurrent],
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.count("ssm.inner_size") // heads,
    }


def _gemma(keys: Keys, model_type: str, period: int, layers_of_27b: int) -> Config:
    config = _decoder(keys, model_type)
    scalar = config["head_dim"]
    if config["num_hidden_layers"] == layers_of_27b:  # the one size that scales scores otherwise
        scalar = config["hidden_size"] // config["num_attention_heads"]
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        config[cap] = keys.get(cap, float, 0) or None
    return config | _windows(keys, config, period) | {"query_pre_attn_scalar": scalar}


def _gemma3(keys: Keys) -> Config:
    config = _gemma(keys, "gemma3_text", 6, 62)
    return config | _two_ropes(keys, config["rope_parameters"])


def _two_ropes(keys: Keys, full: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


def _gemma4(keys: Keys) -> Config:
    config = _common(keys)
    config |= _windows(keys, config, 6)
    layers, kinds, wide = config["num_hidden_layers"], config["layer_types"], config["head_dim"]
    if {"sliding_attention", "full_attention"} - set(kinds):
        raise keys.refusal("attention.sliding_window_pattern", "it must have both kinds of layer")
    local, full = kinds.index("sliding_attention"), kinds.index("full_attention")
    kv_heads = _by_layer(keys, "attention.head_count_kv", layers)
    widths = _by_layer(keys, "feed_forward_length", layers)
    # The pairs that do not turn have an enormous divisor.
    share = keys.vector("rope_freqs.weight", wide // 2).count(1) / (wide // 2)
    rope = {"rope_type": "proportional", "rope_theta": keys.get("rope.freq_base", float)}
    if experts := keys.get("expert_count", int, 0):
        config["enable_moe_block"], config["num_experts"] = True, experts
        config["top_k_experts"] = keys.count("expert_used_count")
        config["moe_intermediate_size"] = keys.count("expert_feed_forward_length")
    return config | {
        "model_type": "gemma4_text",
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0) or None,
        "head_dim": keys.count("attention.key_length_swa"),
        "global_head_dim": wide,
        "num_key_value_heads": kv_heads[local],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": not keys.has_tensor(f"blk.{full}.attn_v.weight"),
        "attention_bias": keys.has_tensor("blk.0.attn_q.bias"),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        **_two_ropes(keys, rope | {"partial_rotary_factor": share}),
    }


def _phi2(keys: Keys) -> Config:
    config = _decoder(keys, "phi", "layer_norm_eps")
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config


def _phi3(keys: Keys) -> Config:
    config = _decoder(keys, "phi3")
    original = keys.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    window = keys.get("attention.sliding_window", int, 0) or None
    return config | {"sliding_window": window, "original_max_position_embeddings": original}


def _gpt_oss(keys: Keys) -> Config:
    config = _decoder(keys, "gpt_oss") | _experts(keys)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"]["truncate"] = False
    return config | _windows(keys, config, 2)


_ARCHITECTURES: dict[str, Callable[[Keys], Config]] = {
    "gemma2": lambda keys: _gemma(keys, "gemma2", 2, 46),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "llama": _llama,
    "mistral3": _mistral3,
    "phi2": _phi2,
    "phi3": _phi3,
    "qwen2": lambda keys: _decoder(keys, "qwen2"),
    "qwen2moe": lambda keys: _qwen_moe(keys, "qwen2_moe"),
    "qwen3": lambda keys: _decoder(keys, "qwen3"),
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "qwen3moe": lambda keys: _qwen_moe(keys, "qwen3_moe"),
    "qwen3next": _qwen3_5,
}
