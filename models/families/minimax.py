"""MiniMax M2: QK-norm across all heads, partial rotary, and experts chosen by biased sigmoids."""

from typing import Any

from baton.models.families.common import attention, decoder, experts, require_if_given, rms_norm
from baton.models.rope_config import read_ropes
from baton.models.traits import DecoderSpec, RouterSpec


def minimax_m2(config: Any) -> DecoderSpec:
    # Switches of the maker's own code, which transformers does not read.
    published = {
        "attn_type_list": [1] * config.num_hidden_layers,
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
        "sliding_window": None,
        "use_qk_norm": True,
        "use_routing_bias": True,
    }
    require_if_given(config, **published)
    if rotary := getattr(config, "rotary_dim", None):  # some releases of transformers ignore it
        config.rope_parameters.setdefault("partial_rotary_factor", rotary / config.head_dim)
    router = RouterSpec(float32=True, scoring="sigmoid", selection_bias="e_score_correction_bias")
    names = {"name": "block_sparse_moe", "gate": "w1", "up": "w3", "down": "w2"}
    size = config.intermediate_size
    return decoder(
        config,
        attention(config, qk_norm=rms_norm(config), qk_norm_across_heads=True),
        experts(config, intermediate_size=size, renormalize=True, router=router, **names),
        ropes=read_ropes(config, partial=True),
    )
