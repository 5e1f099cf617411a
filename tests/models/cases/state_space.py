"""State-space models, alone and beside attention.

Only Nemotron-H has several groups here: in the others, transformers 5.17 normalises across them.
"""

from tests.models.cases import GATED

MAMBA = {"state_size": 12, "time_step_rank": 10}
HYBRID = GATED | {"num_hidden_layers": 3, "mamba_d_state": 12}
HYBRID_2 = HYBRID | {"mamba_n_heads": 8, "mamba_chunk_size": 64}
GRANITE = HYBRID_2 | {"shared_intermediate_size": 48, "tie_word_embeddings": True}
GRANITE |= {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.7}
GRANITE |= {"attention_multiplier": 0.4, "layer_types": ["mamba", "attention", "mamba"]}
NEMOTRON = GATED | {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2}
# transformers 5.17 also takes `time_step_min`, which is for initialising, as a limit.
NEMOTRON |= {"ssm_state_size": 12, "chunk_size": 64, "time_step_min": 1e-9}
NEMOTRON |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "routed_scaling_factor": 1.5}
NEMOTRON |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 48}

CONFIGS = {
    "mamba": MAMBA | {"use_bias": True},
    "falcon_mamba": MAMBA | {"conv_kernel": 3, "use_conv_bias": False, "mixer_rms_eps": 0.05},
    "jamba": HYBRID
    | {"attn_layer_period": 3, "attn_layer_offset": 1, "mamba_dt_rank": 10, "num_experts": 4},
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 12, "use_bias": True}
    | {"time_step_limit": [0.3, 2.0], "chunk_size": 64},
    "bamba": HYBRID_2 | {"attn_layer_indices": [1], "mamba_n_groups": 1},
    "granitemoehybrid": GRANITE
    | {"num_local_experts": 5, "intermediate_size": 32, "position_embedding_type": "nope"},
    "granitemoehybrid dense": GRANITE
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
    "nemotron_h": NEMOTRON | {"num_hidden_layers": 5, "hybrid_override_pattern": "M*-ME"},
    "nemotron_h latent": NEMOTRON
    | {"num_hidden_layers": 4, "hybrid_override_pattern": "-E*M", "moe_latent_size": 48}
    | {"mlp_bias": True, "n_group": 2}
    | {"use_cache": False},  # the cache of transformers fails if the first layer has no state
}
