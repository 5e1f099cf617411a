"""Latent attention, dense and sparse."""

from tests.models.cases import GATED

YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 8.0}
YARN |= {"original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 0.6}
LATENT = GATED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "rms_norm_eps": 1e-3,
    "rope_parameters": YARN,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
}
GROUPS = {"n_group": 4, "topk_group": 2}
NO_GROUPS = {"n_group": 1, "topk_group": 1}
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
# With few heads, many scores would be exactly zero, and transformers breaks ties in no set order.
INDEXER = {"index_topk": 24, "index_n_heads": 16, "index_head_dim": 48}

CONFIGS = {
    "deepseek_v2": LATENT | GROUPS | {"topk_method": "group_limited_greedy"},
    "deepseek_v2 lite": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | GROUPS,
    "glm4_moe_lite": LATENT | NO_GROUPS | PLAIN_ROPE | {"rope_interleave": False},
    "deepseek_v32": LATENT | GROUPS | INDEXER,
    "glm_moe_dsa": LATENT
    | NO_GROUPS
    | PLAIN_ROPE
    | INDEXER
    | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
}
