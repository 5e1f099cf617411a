"""Mixtures with shared experts, other routers, or other layouts."""

from tests.models.cases import GATED, WINDOW

GRANITE = GATED | {"intermediate_size": 32, "num_local_experts": 6, "num_experts_per_tok": 3}
GRANITE |= {"embedding_multiplier": 3, "residual_multiplier": 0.6, "attention_multiplier": 0.1}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 8.0, "truncate": False}

CONFIGS = {
    "glm4": GATED | {"head_dim": 32},
    "glm4_moe": GATED
    | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}
    | {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
    | {"moe_intermediate_size": 32, "n_shared_experts": 2, "routed_scaling_factor": 2.5},
    "minimax_m2": GATED
    | {"intermediate_size": 32, "num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 32}
    | {"rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5}},
    "granitemoe": GRANITE | {"logits_scaling": 0.8},
    "granitemoeshared": GRANITE | {"shared_intermediate_size": 48},
    "qwen2_moe": GATED
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"shared_expert_intermediate_size": 48},
    "llama4_text": GATED
    | {"intermediate_size": 32, "intermediate_size_mlp": 96, "head_dim": 16, "moe_layers": [0]}
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "no_rope_layer_interval": 2}
    | {"attention_chunk_size": 24, "floor_scale": 8, "attn_scale": 0.4},
    "gpt_oss": GATED
    | WINDOW
    | {"head_dim": 32, "num_local_experts": 5, "num_experts_per_tok": 2}
    | {"rope_parameters": YARN | {"original_max_position_embeddings": 64}},
}
