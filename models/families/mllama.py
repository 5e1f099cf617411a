"""Mllama (Llama 3.2 Vision): Llama, with layers between its own that attend to images."""

from dataclasses import dataclass
from typing import Any

from baton.models.families.common import gated_mlp, rms_norm
from baton.models.families.encoder_decoder import (
    CrossAttentionSpec,
    CrossDecoderSpec,
    SelfAttentionSpec,
)
from baton.models.rope_config import read_ropes
from baton.models.towers.spec import TowerSpec
from baton.models.traits import AttentionSpec, DecoderSpec, Names
from baton.proto.errors import SetupError

INPUT_ONLY_TOKENS = 8  # the embedding has these beyond the LM head's, such as <|image|>


@dataclass(frozen=True, kw_only=True)
class MllamaSpec(CrossDecoderSpec):
    implementation = "baton.models.mllama:Mllama"

    @property
    def vocab_size(self) -> int:
        return int(self.config.vocab_size) + INPUT_ONLY_TOKENS


def mllama(config: Any) -> DecoderSpec:
    count, crossing = config.num_attention_heads, config.cross_attention_layers
    if any(layer == 0 or layer - 1 in crossing for layer in crossing):
        raise SetupError("each of cross_attention_layers must follow a layer of self-attention")
    heads = {"num_heads": count, "num_kv_heads": config.num_key_value_heads}
    heads["head_dim"] = config.hidden_size // count
    norm = rms_norm(config)

    def mixer(layer: int) -> AttentionSpec:
        if layer not in crossing:
            return SelfAttentionSpec(**heads)
        return CrossAttentionSpec(name="cross_attn", kv_layer=layer - 1, qk_norm=norm, **heads)

    return MllamaSpec(
        config=config,
        mixers=tuple(map(mixer, range(config.num_hidden_layers))),
        mlps=(gated_mlp(config),) * config.num_hidden_layers,
        norm=norm,
        ropes=read_ropes(config),
        max_positions=config.max_position_embeddings,
        names=Names(
            body=("language_model.model", "model.language_model"),
            head=("language_model.lm_head", "lm_head"),
        ),
    )


def mllama_tower(config: Any) -> TowerSpec:
    return TowerSpec(
        config=config,
        implementation="baton.models.towers.encoders:MllamaTower",
        modules=("model.vision_model", "model.multi_modal_projector"),
        processor="baton.models.towers.encoder_processors:MllamaProcessor",
        processor_class="MllamaProcessor",
        inputs=("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask"),
    )
