"""The first Qwen: Qwen 2's layers under GPT-2's names."""

from typing import Any

from baton.models.families.common import attention, decoder, plain_rope, require
from baton.models.families.gpt2 import NAMES
from baton.models.traits import DecoderSpec, DenseMlpSpec


def qwen(config: Any) -> DecoderSpec:
    """The spec of the first Qwen.

    The context is `seq_length`: `use_dynamic_ntk` and `use_logn_attn` act only beyond it.
    """
    require(config, no_bias=True, scale_attn_weights=True, visual=None, audio=None)
    size = config.intermediate_size // 2  # the config counts the gate's outputs too
    return decoder(
        config,
        attention(config, qkv_bias=True, name="attn", qkv="c_attn", output="c_proj"),
        DenseMlpSpec(intermediate_size=size, activation="silu", gate="w2", up="w1", down="c_proj"),
        ropes=plain_rope(config.rotary_emb_base, config.rotary_pct),
        names=NAMES,
    )
