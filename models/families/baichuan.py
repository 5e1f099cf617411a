"""Baichuan 1 and 2: Llama with a fused QKV, and with ALiBi in place of RoPE at 13B.

Each of the four has code of its own, and no switch says which. They are told apart by their sizes.
"""

from typing import Any

from baton.models.families.common import alibi_slopes, attention, decoder, gated_mlp
from baton.models.rope_config import read_ropes
from baton.models.traits import DecoderSpec

_HIDDEN_SIZE_13B = 5120
_VOCAB_SIZE_2 = 125_696  # Baichuan 1 has 64,000 tokens. Fine-tunes of either may add some.


def baichuan(config: Any) -> DecoderSpec:
    has_alibi = config.hidden_size == _HIDDEN_SIZE_13B or not config.max_position_embeddings
    slopes = alibi_slopes(config.num_attention_heads) if has_alibi else ()
    return decoder(
        config,
        attention(config, alibi=slopes, qkv="W_pack"),
        gated_mlp(config),
        ropes={} if has_alibi else read_ropes(config),
        max_positions=config.model_max_length if has_alibi else config.max_position_embeddings,
        normalized_head=config.vocab_size >= _VOCAB_SIZE_2,
    )
