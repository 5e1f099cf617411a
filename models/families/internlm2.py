"""InternLM 2 and 2.5: Llama under other names, with a fused QKV."""

from typing import Any

from baton.models.families.common import attention, decoder, gated_mlp
from baton.models.traits import DecoderSpec, Names

_NAMES = Names(
    head=("output",), embedding="tok_embeddings", mixer_norm="attention_norm", mlp_norm="ffn_norm"
)


def internlm2(config: Any) -> DecoderSpec:
    return decoder(
        config,
        attention(config, config.bias, name="attention", qkv="wqkv", grouped_qkv=True, output="wo"),
        gated_mlp(config, name="feed_forward", gate="w1", up="w3", down="w2"),
        names=_NAMES,
    )
