"""T5, BART and Whisper, and the traits of any decoder that attends to an encoder's output."""

from dataclasses import dataclass, replace
from typing import Any

from baton.models.families.common import activation, plain_mlp, require
from baton.models.towers.spec import TowerSpec
from baton.models.traits import AttentionSpec, DecoderSpec, DenseMlpSpec, Names, NormSpec
from baton.proto.hashing import HASH_TOKENS

SAMPLE_RATE = 16_000  # of the sound that Whisper hears
SAMPLES_A_ROW = 320  # 20 ms: one position of its encoder, and the step between its timestamps
# T5's positions are relative, so it has no limit of its own. Its encoder's memory is quadratic.
_T5_TOKENS = 2048
_BART_NAMES = Names(
    body=("model.decoder", "decoder"),
    mixer_norm="self_attn_layer_norm",
    mlp_norm="final_layer_norm",
    final_norm="layer_norm",
)


@dataclass(frozen=True, kw_only=True)
class SelfAttentionSpec(AttentionSpec):
    """Causal attention among a decoder's tokens, which follow an encoder's input in the cache."""

    implementation = "baton.models.mixers.cross_attention:SelfAttention"

    inputs: tuple[str, str, str] = ("q_proj", "k_proj", "v_proj")
    # T5's learned scores by distance: their number, and the distance from which the last applies.
    distance_buckets: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class CrossAttentionSpec(SelfAttentionSpec):
    """Attention to an encoder's output, whose keys and values lie in the cache of `kv_layer`."""

    implementation = "baton.models.mixers.cross_attention:CrossAttention"


@dataclass(frozen=True, kw_only=True)
class CrossDecoderSpec(DecoderSpec):
    """A decoder whose sequences may begin with an encoder's input. See `state.CrossSpec`."""


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderSpec(CrossDecoderSpec):
    """Describes T5, BART or Whisper. A decoder layer has self- and cross-attention, and an MLP."""

    implementation = "baton.models.encoder_decoder:EncoderDecoder"

    own: SelfAttentionSpec
    cross: CrossAttentionSpec
    cross_norm: str
    encoder_positions: int
    decoder_positions: int
    learned_positions: str = ""  # the table's name
    post_norm: bool = False  # each norm follows its residual add
    encoder_parameters: int

    @property
    def layers(self) -> int:  # the config's `num_hidden_layers` counts the encoder's
        return len(self.mixers)

    def layer_parameters(self, active: bool) -> int:
        cross = self.layers * self.cross.parameters(self.hidden_size, active)
        return super().layer_parameters(active) + cross + (0 if active else self.encoder_parameters)


def padded_length(encoder_positions: int) -> int:
    """The positions that an encoder's input takes. They end on a hash, so all can be cached."""
    return encoder_positions + -encoder_positions % HASH_TOKENS


def t5(config: Any) -> DecoderSpec:
    require(config, is_encoder_decoder=True)
    heads: dict[str, Any] = {"num_heads": config.num_heads, "num_kv_heads": config.num_heads}
    heads |= {"head_dim": config.d_kv, "scale": 1, "inputs": ("q", "k", "v"), "output": "o"}
    buckets = config.relative_attention_num_buckets, config.relative_attention_max_distance
    own = SelfAttentionSpec(name="layer.0.SelfAttention", distance_buckets=buckets, **heads)
    mlp = DenseMlpSpec(
        name="layer.2.DenseReluDense",
        intermediate_size=config.d_ff,
        activation=activation(config.dense_act_fn),
        gate="wi_0" if config.is_gated_act else "",
        up="wi_1" if config.is_gated_act else "wi",
        down="wo",
    )
    return _spec(
        config,
        (own, mlp),
        layers=(config.num_layers, config.num_decoder_layers),
        positions=(_T5_TOKENS, _T5_TOKENS),
        cross=CrossAttentionSpec(name="layer.1.EncDecAttention", **heads),
        cross_norm="layer.1.layer_norm",
        norm=NormSpec("rms", config.layer_norm_epsilon),
        names=Names(
            body=("decoder",),
            layers="block",
            final_norm="final_layer_norm",
            mixer_norm="layer.0.layer_norm",
            mlp_norm="layer.2.layer_norm",
        ),
        logit_scale=config.d_model**-0.5 if config.scale_decoder_outputs else 1,
        fits_float16=False,
    )


def bart(config: Any) -> DecoderSpec:
    last_norm = f"layers.{config.decoder_layers - 1}.final_layer_norm"
    return _like_bart(
        config,
        positions=(config.max_position_embeddings,) * 2,
        names=replace(_BART_NAMES, final_norm=last_norm),
        post_norm=True,
        first_position=2,
        embedding_scale=config.d_model**0.5 if config.scale_embedding else 1,
    )


def whisper(config: Any) -> DecoderSpec:
    require(config, scale_embedding=False)
    return _like_bart(
        config,
        positions=(config.max_source_positions, config.max_target_positions),
        names=replace(_BART_NAMES, head=("proj_out",)),
    )


def text_tower(config: Any) -> TowerSpec:
    return TowerSpec(
        config=config,
        modalities=("text",),
        implementation="baton.models.towers.encoders:TextEncoder",
        auto_class="AutoModelForSeq2SeqLM",
        modules=("encoder" if config.model_type == "t5" else "model.encoder",),
        processor="",
    )


def whisper_tower(config: Any) -> TowerSpec:
    return TowerSpec(
        config=config,
        modalities=("audio",),
        implementation="baton.models.towers.encoders:WhisperEncoder",
        auto_class="AutoModelForSpeechSeq2Seq",
        modules=("model.encoder",),
        processor="",
    )


def _like_bart(config: Any, **traits: Any) -> DecoderSpec:
    require(config, is_encoder_decoder=True)
    count, inner = config.decoder_attention_heads, config.decoder_ffn_dim
    heads = {"num_heads": count, "num_kv_heads": count, "head_dim": config.d_model // count}
    heads |= {"qkv_bias": True, "output_bias": True, "output": "out_proj"}
    mlp = plain_mlp(inner, config.activation_function, "fc1", "fc2", bias=True, name="")
    return _spec(
        config,
        (SelfAttentionSpec(**heads), mlp),
        layers=(config.encoder_layers, config.decoder_layers),
        cross=CrossAttentionSpec(name="encoder_attn", **heads),
        cross_norm="encoder_attn_layer_norm",
        norm=NormSpec("layer", 1e-5),
        learned_positions="embed_positions",
        **traits,
    )


def _spec(
    config: Any,
    blocks: tuple[SelfAttentionSpec, DenseMlpSpec],
    layers: tuple[int, int],
    positions: tuple[int, int],
    **traits: Any,
) -> DecoderSpec:
    """Builds the spec. `layers` and `positions` are the encoder's, then the decoder's."""
    mixers, mlps = ((block,) * layers[1] for block in blocks)
    return EncoderDecoderSpec(
        config=config,
        mixers=mixers,
        mlps=mlps,
        own=blocks[0],
        max_positions=padded_length(positions[0]) + positions[1],
        encoder_positions=positions[0],
        decoder_positions=positions[1],
        encoder_parameters=layers[0] * sum(b.parameters(config.d_model, False) for b in blocks),
        **traits,
    )
