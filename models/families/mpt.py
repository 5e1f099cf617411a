"""MPT: ALiBi, and no biases, even in its LayerNorms."""

from types import SimpleNamespace
from typing import Any

from baton.models.families.common import alibi_slopes, attention, decoder, plain_mlp, require
from baton.models.traits import DecoderSpec, Names, NormSpec

_NAMES = Names(
    body=("transformer", ""),
    embedding="wte",
    layers="blocks",
    final_norm="norm_f",
    mixer_norm="norm_1",
    mlp_norm="norm_2",
)


def mpt(config: Any) -> DecoderSpec:
    require(config, no_bias=True, logit_scale=None, final_logit_softcapping=None)
    require(config, block_overrides=None)
    if config.norm_type != "low_precision_layernorm":
        require(config, norm_type="layernorm")
    heads, mlp = config.attn_config, config.ffn_config
    _require_in(heads, attn_type="multihead_attention", alibi=True, rope=False, prefix_lm=False)
    _require_in(heads, qk_ln=False, qk_gn=False, sliding_window_size=-1)
    _require_in(heads, attn_logit_softcapping=None)
    _require_in(mlp, ffn_type="mptmlp", ffn_act_fn=None, ffn_hidden_size=None)
    mixer = attention(
        config,
        alibi=alibi_slopes(config.num_attention_heads, heads.get("alibi_bias_max", 8)),
        scale=heads.get("softmax_scale"),
        clip_qkv=heads.get("clip_qkv") or 0,
        name="attn",
        qkv="Wqkv",
        output="out_proj",
    )
    size = int(config.expansion_ratio * config.hidden_size)
    return decoder(
        config,
        mixer,
        plain_mlp(size, "gelu", "up_proj", "down_proj", name="ffn"),
        norm=NormSpec("layer_no_bias", getattr(config, "norm_eps", config.layer_norm_epsilon)),
        ropes={},
        names=_NAMES,
    )


def _require_in(section: dict[str, Any], **wanted: object) -> None:
    """`require` for a nested part of the config, which may leave any switch out."""
    require(SimpleNamespace(**wanted | section | {"model_type": "mpt"}), **wanted)
