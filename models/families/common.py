"""Reads the config keys that most families share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from baton.models.rope_config import Ropes, read_ropes, rotary_dim
from baton.models.traits import (
    AttentionSpec,
    BlockSpec,
    DecoderSpec,
    DenseMlpSpec,
    ExpertsSpec,
    MtpSpec,
    Names,
    NormSpec,
    RouterSpec,
)
from baton.proto.errors import SetupError

# Llama's names, alone or in a checkpoint that also has a tower.
MAYBE_WRAPPED = Names(
    body=("model", "language_model.model", ""), head=("lm_head", "language_model.lm_head")
)
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "relu2",
}


def require(config: Any, **wanted: object) -> None:
    """Refuses, by name, a config switch that has another value than the one implemented."""
    for name, value in wanted.items():
        if (found := getattr(config, name)) != value:
            raise SetupError(
                f"{name} {found} is not supported in {config.model_type}, only {value}"
            )


def require_if_given(config: Any, **wanted: object) -> None:
    """`require`, for keys of published configs that transformers does not read."""
    given = {name for name in wanted if getattr(config, name, None) is not None}
    require(config, **{name: value for name, value in wanted.items() if name in given})


def activation(name: str) -> str:
    """The kernels' name for one of transformers' activations."""
    if name not in _ACTIVATIONS:
        raise SetupError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]


def attention(config: Any, bias: bool = False, **traits: Any) -> AttentionSpec:
    """Attention with the config's heads. `bias` is for all four projections."""
    heads = config.num_attention_heads
    defaults = {
        "num_heads": heads,
        "num_kv_heads": getattr(config, "num_key_value_heads", heads),
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "qkv_bias": bias,
        "output_bias": bias,
    }
    spec = AttentionSpec(**defaults | traits)
    if heads % spec.num_kv_heads:
        raise SetupError("num_attention_heads is not a multiple of num_key_value_heads")
    return spec


def windowed(config: Any, spec: AttentionSpec, by_layer: bool = True) -> list[AttentionSpec]:
    """`spec` for each layer, with its sliding window. Without `layer_types`, all layers have one.

    `by_layer` is False for a family in which transformers ignores `layer_types`.
    """
    if (window := config.sliding_window) is not None and window < 1:
        raise SetupError(f"sliding_window {window} is not supported")
    sizes = {"sliding_attention": window or 0, "full_attention": 0}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - set(sizes):
        raise SetupError(f"the layer type {unknown.pop()!r} is not supported")
    if not by_layer and window and "full_attention" in kinds:
        raise SetupError("layer_types is not supported in this family")
    return [replace(spec, window=sizes[kind]) for kind in kinds]


def alibi_slopes(heads: int, bias_max: float = 8) -> tuple[float, ...]:
    """A geometric series down to 2**-bias_max. Heads beyond a power of two go between its terms."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(index + 0.5 for index in range(heads - whole))]
    return tuple(2 ** (-bias_max * step / whole) for step in steps)


def plain_rope(theta: float, share: float) -> Ropes:
    """Unscaled RoPE on `share` of each head, for a config with no `rope_parameters`."""
    return {None: {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": share}}


def gated_mlp(config: Any, **traits: Any) -> DenseMlpSpec:
    function = activation(config.hidden_act)
    return DenseMlpSpec(intermediate_size=config.intermediate_size, activation=function, **traits)


def plain_mlp(size: int, function: str, up: str, down: str, **traits: Any) -> DenseMlpSpec:
    """An MLP with no gate."""
    return DenseMlpSpec(
        intermediate_size=size, activation=activation(function), gate="", up=up, down=down, **traits
    )


def experts(config: Any, **traits: Any) -> ExpertsSpec:
    """The spec of a mixture of experts.

    Unless `traits` give `num_experts`, `top_k` and `activation`, they are the config's.
    """
    if "num_experts" not in traits:
        traits["num_experts"] = config.num_experts
    if "top_k" not in traits:
        traits["top_k"] = config.num_experts_per_tok
    if "activation" not in traits:
        traits["activation"] = activation(config.hidden_act)
    return ExpertsSpec(**traits)


def grouped_sigmoid_router(config: Any) -> RouterSpec:
    """DeepSeek V3's router, which other families have taken over."""
    return RouterSpec(
        float32=True,
        scoring="sigmoid",
        selection_bias="gate.e_score_correction_bias",
        num_groups=config.n_group,
        top_groups=config.topk_group,
        group_top_k=2,
        scale=config.routed_scaling_factor,
    )


def rms_norm(config: Any) -> NormSpec:
    return NormSpec("rms", config.rms_norm_eps)


def next_layer_mtp(config: Any, mixer: BlockSpec, mlp: BlockSpec) -> MtpSpec | None:
    """DeepSeek's kind of head, which is stored as the layer after the last."""
    if not getattr(config, "num_nextn_predict_layers", 0):
        return None
    return MtpSpec(mixer=mixer, mlp=mlp, roots=(f"model.layers.{config.num_hidden_layers}",))


def decoder(
    config: Any,
    mixers: BlockSpec | Sequence[BlockSpec],
    mlps: BlockSpec | Sequence[BlockSpec | None] | None,
    **traits: Any,
) -> DecoderSpec:
    """Builds a family's `DecoderSpec`.

    `mixers` and `mlps` are each one for all layers, or a list with one for each. Unless `traits`
    give `norm`, `ropes` and `max_positions`, they are read as for Llama.
    """

    def by_layer(blocks: Any) -> tuple[Any, ...]:
        is_list = isinstance(blocks, Sequence)
        return tuple(blocks) if is_list else (blocks,) * config.num_hidden_layers

    if "norm" not in traits:
        traits["norm"] = rms_norm(config)
    if "ropes" not in traits:
        traits["ropes"] = read_ropes(config)
    if "max_positions" not in traits:
        traits["max_positions"] = config.max_position_embeddings
    spec = DecoderSpec(config=config, mixers=by_layer(mixers), mlps=by_layer(mlps), **traits)
    for dim in {each.head_dim for each in spec.mixers if isinstance(each, AttentionSpec)}:
        if (rotary := rotary_dim(spec.ropes, dim)) % 2 or dim % 2 or rotary > dim:
            raise SetupError(f"heads of {dim}, {rotary} rotary, are not supported")
    return spec
