"""Llama 4: chunked attention with RoPE, full attention without, and experts beside a shared one."""

from dataclasses import replace
from typing import Any

from baton.models.families.common import MAYBE_WRAPPED, attention, decoder, experts, gated_mlp
from baton.models.towers.spec import TowerSpec
from baton.models.traits import AttentionSpec, DecoderSpec, NormSpec, RouterSpec, Temperature
from baton.proto.errors import SetupError


def llama4(config: Any) -> DecoderSpec:
    """The text model, alone or beside a vision tower."""
    shared = gated_mlp(config, name="shared_expert")
    dense = replace(shared, name="feed_forward", intermediate_size=config.intermediate_size_mlp)
    sparse = experts(
        config,
        name="feed_forward",
        num_experts=config.num_local_experts,
        intermediate_size=config.intermediate_size,
        renormalize=False,
        router=RouterSpec(name="router", scoring="sigmoid"),
        scales_inputs=True,
        shared=shared,
        transposed=True,
    )
    # Our norm comes before RoPE and theirs after. That is the same unless RoPE changes lengths.
    if config.use_qk_norm and (kind := config.rope_parameters["rope_type"]) in ("yarn", "longrope"):
        raise SetupError(f"RoPE scaling {kind!r} is not supported with use_qk_norm")
    layers = range(config.num_hidden_layers)
    mlps = [sparse if layer in config.moe_layers else dense for layer in layers]
    return decoder(
        config, [_attention(config, layer) for layer in layers], mlps, names=MAYBE_WRAPPED
    )


def llama4_tower(config: Any) -> TowerSpec:
    return TowerSpec(
        config=config,
        implementation="baton.models.towers.variants:Llama4Tower",
        modules=("vision_model", "multi_modal_projector"),
        processor="baton.models.towers.pillow_processors:Llama4Processor",
        processor_class="Llama4Processor",
        pixel_layout="planes",
        embeddings_frame=None,
    )


def _attention(config: Any, layer: int) -> AttentionSpec:
    spec = attention(config, bias=config.attention_bias, interleaved_rope=True)
    if (kind := config.layer_types[layer]) not in ("chunked_attention", "full_attention"):
        raise SetupError(f"the layer type {kind!r} is not supported")
    if kind == "chunked_attention" and config.attention_chunk_size:
        spec = replace(spec, window=config.attention_chunk_size, chunked=True)
    if config.no_rope_layers[layer]:  # despite its name, it is 1 for a layer with RoPE
        norm = NormSpec("rms_no_weight", config.rms_norm_eps)
        return replace(spec, qk_norm=norm if config.use_qk_norm else None)
    tuning = Temperature(config.attn_scale, config.floor_scale, 1)
    return replace(spec, rope=False, temperature=tuning if config.attn_temperature_tuning else None)
