"""Gemma 2 and 3: windows in some layers, four norms a layer, and soft-capping or QK-norm."""

from dataclasses import replace
from typing import Any

from baton.models.families.common import activation, attention, decoder, require, windowed
from baton.models.towers.spec import TowerSpec
from baton.models.traits import AttentionSpec, DecoderSpec, DenseMlpSpec, Names, NormSpec

NAMES = Names(
    # A checkpoint that also holds a vision tower has its decoder further down.
    body=("model", "language_model.model", "model.language_model", ""),
    head=("lm_head", "language_model.lm_head"),
    mixer_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)


def gemma2(config: Any, qk_norm: bool = False) -> DecoderSpec:
    norm, function = NormSpec("rms_plus_one", config.rms_norm_eps), config.hidden_activation
    mixer = attention(
        config,
        bias=config.attention_bias,
        qk_norm=norm if qk_norm else None,
        scale=config.query_pre_attn_scalar**-0.5,
        softcap=config.attn_logit_softcapping or 0,
    )
    return decoder(
        config,
        windowed(config, mixer),
        DenseMlpSpec(intermediate_size=config.intermediate_size, activation=activation(function)),
        norm=norm,
        names=NAMES,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping or 0,
        fits_float16=False,
    )


def gemma3_text(config: Any) -> DecoderSpec:
    require(config, attn_logit_softcapping=None)  # transformers reads it, and caps nothing
    return gemma2(config, qk_norm=True)


def gemma3(config: Any) -> DecoderSpec:
    """The text model of a checkpoint with a vision tower."""
    require(config, model_type="gemma3_text", final_logit_softcapping=None)
    spec = gemma3_text(config)
    layers = (each for each in spec.mixers if isinstance(each, AttentionSpec))
    return replace(spec, mixers=tuple(replace(each, bidirectional_media=True) for each in layers))


def gemma3_tower(config: Any) -> TowerSpec:
    return TowerSpec(
        config=config,
        modules=("model.vision_tower", "model.multi_modal_projector"),
        is_bidirectional=True,
        processor_class="Gemma3Processor",
        processor_settings={"image_seq_length": config.mm_tokens_per_image},
        pixel_layout="planes",
        embeddings_frame="\n\n<start_of_image>{}<end_of_image>\n\n",
    )
