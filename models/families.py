"""How each family differs from Llama, as a function of its config. Nothing here needs torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from baton.proto.errors import SetupError

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
    "relu": "relu",
}


@dataclass(frozen=True, kw_only=True)
class Names:
    """Where a checkpoint keeps its modules. An empty name is a module that the family lacks."""

    body: tuple[str, ...] = ("model", "")  # checkpoints differ; here, empty is the top level
    head: tuple[str, ...] = ("lm_head",)
    # In the body:
    embedding: str = "embed_tokens"
    embedding_norm: str = ""
    positions: str = ""
    layers: str = "layers"
    final_norm: str = "norm"
    # In a layer:
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    attention_output_norm: str = ""
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"  # empty if its projections lie in the layer itself
    mlp_output_norm: str = ""
    # In those:
    qkv: str = ""  # one matrix in place of q_proj, k_proj and v_proj
    output: str = "o_proj"
    gate: str = "gate_proj"  # if it is also `up`, the first half of that matrix
    up: str = "up_proj"
    down: str = "down_proj"


@dataclass(frozen=True)
class Mixture:
    """Of experts, in place of the MLP."""

    layers: frozenset[int]
    experts: int
    chosen: int  # for each token
    inner_size: int
    normalized: bool  # whether the shares of the chosen add up to one


@dataclass(frozen=True, kw_only=True)
class Traits:
    inner_size: int
    activation: str
    norm_eps: float
    names: Names = field(default_factory=Names)
    transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]
    stored_kv_heads: int | None = None  # if the config calls them other than num_key_value_heads
    grouped_qkv: bool = False  # `names.qkv` goes KV head by KV head: its queries, key and value
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    parallel: bool = False  # the MLP reads the layer's input, as attention does
    mixture: Mixture | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    positions: Literal["rotary", "learned", "alibi"] = "rotary"
    partial_rotary: bool = False  # whether the family heeds partial_rotary_factor
    first_position: int = 0  # its row among the learned positions
    windows: tuple[int, ...] = ()  # by layer; 0 is none
    head_norm: bool = False  # of each query and key
    attention_scale: float | None = None
    attention_cap: float = 0
    embedding_scale: float = 1
    residual_scale: float = 1  # of what attention and the MLP add
    logit_scale: float = 1
    logit_cap: float = 0
    fits_float16: bool = True


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise SetupError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]


def _require(config: Any, **wanted: object) -> None:
    for name, value in wanted.items():
        if (found := getattr(config, name)) != value:
            raise SetupError(
                f"{name} {found} is not supported in {config.model_type}, only {value}"
            )


def _windows(config: Any) -> tuple[int, ...]:
    """Without `layer_types`, a window is in every layer."""
    if (window := config.sliding_window) is not None and window < 1:
        raise SetupError(f"sliding_window {window} is not supported")
    sizes = {"sliding_attention": window or 0, "full_attention": 0}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - set(sizes):
        raise SetupError(f"the layer type {unknown.pop()!r} is not supported")
    if config.model_type in ("mixtral", "phi3") and window and "full_attention" in kinds:
        raise SetupError("layer_types is not supported in this family")  # transformers ignores it
    return tuple(sizes[kind] for kind in kinds)


def _gated(config: Any, activation: str = "hidden_act", **traits: Any) -> Traits:
    """Llama and its descendants: RMSNorm, RoPE and a gated MLP."""
    return Traits(
        inner_size=config.intermediate_size,
        activation=_activation(getattr(config, activation)),
        norm_eps=config.rms_norm_eps,
        **traits,
    )


def _biases(attention: bool, mlp: bool = False) -> dict[str, Any]:
    return {"qkv_bias": attention, "output_bias": attention, "mlp_bias": mlp}


def _llama(config: Any) -> Traits:
    return _gated(config, **_biases(config.attention_bias, config.mlp_bias))


def _mistral(config: Any) -> Traits:
    return _gated(config, windows=_windows(config))


def _qwen2(config: Any) -> Traits:
    return _gated(config, windows=_windows(config), qkv_bias=True)


def _qwen3(config: Any) -> Traits:
    biases = _biases(config.attention_bias)
    return _gated(config, windows=_windows(config), head_norm=True, **biases)


def _mixture(config: Any, layers: Iterable[int], inner_size: int, normalized: bool) -> Mixture:
    _require(config, hidden_act="silu")
    experts, chosen = config.num_experts, config.num_experts_per_tok
    if not 0 < chosen <= experts:
        raise SetupError(f"num_experts_per_tok is {chosen}, and there are {experts} experts")
    return Mixture(frozenset(layers), experts, chosen, inner_size, normalized)


def _mixtral(config: Any) -> Traits:
    names = Names(mlp="block_sparse_moe", gate="w1", up="w3", down="w2")
    mixture = _mixture(config, range(config.num_hidden_layers), config.intermediate_size, True)
    return replace(_mistral(config), names=names, mixture=mixture)


def _qwen3_moe(config: Any) -> Traits:
    step = config.decoder_sparse_step
    layers = set(range(step - 1, config.num_hidden_layers, step)) - set(config.mlp_only_layers)
    mixture = _mixture(config, layers, config.moe_intermediate_size, config.norm_topk_prob)
    return replace(_qwen3(config), mixture=mixture)


def _phi3(config: Any) -> Traits:
    names = Names(qkv="qkv_proj", gate="gate_up_proj", up="gate_up_proj")
    return _gated(config, names=names, windows=_windows(config), partial_rotary=True)


def _granite(config: Any) -> Traits:
    return replace(
        _llama(config),
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _gemma2(config: Any) -> Traits:
    return _gated(
        config,
        "hidden_activation",
        names=Names(
            # A checkpoint that also holds a vision tower has its decoder further down.
            body=("model", "language_model.model", "model.language_model", ""),
            head=("lm_head", "language_model.lm_head"),
            attention_output_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_output_norm="post_feedforward_layernorm",
        ),
        norm="rms_plus_one",
        windows=_windows(config),
        attention_scale=config.query_pre_attn_scalar**-0.5,
        attention_cap=config.attn_logit_softcapping or 0,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping or 0,
        fits_float16=False,
        **_biases(config.attention_bias),
    )


def _gemma3(config: Any) -> Traits:
    _require(config, attn_logit_softcapping=None)  # transformers reads it, and caps nothing
    return replace(_gemma2(config), head_norm=True)


def _gemma3_with_vision(config: Any) -> Traits:
    _require(config, model_type="gemma3_text", final_logit_softcapping=None)
    return _gemma3(config)


def _gpt2(config: Any) -> Traits:
    _require(config, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    return Traits(
        inner_size=config.n_inner or 4 * config.n_embd,
        activation=_activation(config.activation_function),
        norm_eps=config.layer_norm_epsilon,
        names=Names(
            body=("transformer", ""),
            embedding="wte",
            positions="wpe",
            layers="h",
            final_norm="ln_f",
            attention_norm="ln_1",
            attention="attn",
            mlp_norm="ln_2",
            qkv="c_attn",
            output="c_proj",
            gate="",
            up="c_fc",
            down="c_proj",
        ),
        transposed=True,
        norm="layer",
        positions="learned",
        attention_scale=None if config.scale_attn_weights else 1,
        **_biases(True, True),
    )


def _opt(config: Any) -> Traits:
    _require(config, do_layer_norm_before=True, word_embed_proj_dim=config.hidden_size)
    _require(config, layer_norm_elementwise_affine=True, _remove_final_layer_norm=False)
    return Traits(
        inner_size=config.ffn_dim,
        activation=_activation(config.activation_function),
        norm_eps=1e-5,
        names=Names(
            body=("model.decoder", "decoder"),
            positions="embed_positions",
            final_norm="final_layer_norm",
            attention_norm="self_attn_layer_norm",
            mlp_norm="final_layer_norm",
            mlp="",
            output="out_proj",
            gate="",
            up="fc1",
            down="fc2",
        ),
        norm="layer",
        positions="learned",
        first_position=2,
        **_biases(config.enable_bias, config.enable_bias),
    )


# GPT-NeoX, Falcon and BLOOM were trained with descendants of Megatron-LM, and keep its names.
_MEGATRON = Names(
    body=("transformer", ""),
    embedding="word_embeddings",
    layers="h",
    final_norm="ln_f",
    attention="self_attention",
    qkv="query_key_value",
    output="dense",
    gate="",
    up="dense_h_to_4h",
    down="dense_4h_to_h",
)


def _gpt_neox(config: Any) -> Traits:
    return Traits(
        inner_size=config.intermediate_size,
        activation=_activation(config.hidden_act),
        norm_eps=config.layer_norm_eps,
        names=replace(
            _MEGATRON,
            body=("gpt_neox", ""),
            head=("embed_out", "lm_head"),
            embedding="embed_in",
            layers="layers",
            final_norm="final_layer_norm",
            attention="attention",
        ),
        grouped_qkv=True,
        norm="layer",
        parallel=config.use_parallel_residual,
        partial_rotary=True,
        **_biases(config.attention_bias, True),
    )


def _falcon(config: Any) -> Traits:
    _require(config, alibi=False)  # its biases are rounded to bfloat16 position by position
    names = replace(_MEGATRON, mlp_norm="input_layernorm") if config.parallel_attn else _MEGATRON
    if config.new_decoder_architecture:
        _require(config, parallel_attn=True)
        if config.num_ln_in_parallel_attn != 1:
            names = replace(names, attention_norm="ln_attn", mlp_norm="ln_mlp")
    is_multi_query = config.multi_query and not config.new_decoder_architecture
    return Traits(
        inner_size=config.ffn_hidden_size,
        activation=_activation(config.activation),
        norm_eps=config.layer_norm_epsilon,
        names=names,
        stored_kv_heads=1 if is_multi_query else config.num_kv_heads,
        grouped_qkv=True,
        norm="layer",
        parallel=config.parallel_attn,
        **_biases(config.bias, config.bias),
    )


def _bloom(config: Any) -> Traits:
    _require(config, apply_residual_connection_post_layernorm=False, slow_but_exact=False)
    return Traits(
        inner_size=4 * config.hidden_size,
        activation="gelu_tanh",
        norm_eps=config.layer_norm_epsilon,
        names=replace(_MEGATRON, embedding_norm="word_embeddings_layernorm"),
        grouped_qkv=True,
        norm="layer",
        positions="alibi",
        **_biases(True, True),
    )


# By the `model_type` of config.json.
FAMILIES: dict[str, Callable[[Any], Traits]] = {
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "phi3": _phi3,
    "granite": _granite,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gemma3": _gemma3_with_vision,
    "gpt2": _gpt2,
    "opt": _opt,
    "gpt_neox": _gpt_neox,
    "falcon": _falcon,
    "bloom": _bloom,
}
