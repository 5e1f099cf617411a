"""Gemma 4, in the forms of E2B, 26B-A4B and 12B."""

from tests.models.cases import GATED, WINDOW
from tests.support.checkpoints import VOCAB_SIZE

LOCAL, GLOBAL = "sliding_attention", "full_attention"
GEMMA_4 = GATED | WINDOW | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 5.0}
GEMMA_4["rope_parameters"] = {
    LOCAL: {"rope_type": "default", "rope_theta": 100.0},
    GLOBAL: {"rope_type": "proportional", "rope_theta": 300.0, "partial_rotary_factor": 0.25},
}
LARGE = GEMMA_4 | {"layer_types": [LOCAL, GLOBAL], "use_bidirectional_attention": "vision"}
LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

CONFIGS = {
    "gemma4_text": GEMMA_4
    | {"num_hidden_layers": 6, "layer_types": [LOCAL, GLOBAL] * 3}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB_SIZE},
    "gemma4_text experts": LARGE
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "attention_bias": True}
    | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4_unified_text": LARGE,
}
