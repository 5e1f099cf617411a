"""Families in which every layer has plain attention."""

from tests.models.cases import ANY, GATED, WINDOW

SECOND_LAYER_SLIDES = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
GEMMA = GATED | WINDOW | {"head_dim": 32, "query_pre_attn_scalar": 24}
GEMMA_3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 5e4, "factor": 8.0},
    },
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 4.0, 6.0, 8.0, 9.0],
    "partial_rotary_factor": 0.75,
}

CONFIGS = {
    "mistral": GATED | WINDOW | {"head_dim": 32},
    "qwen2": GATED | SECOND_LAYER_SLIDES | {"rope_parameters": {"rope_theta": 300.0}},
    "qwen3": GATED | SECOND_LAYER_SLIDES | {"head_dim": 32, "tie_word_embeddings": True},
    "mixtral": GATED | WINDOW | {"num_local_experts": 4},
    "qwen3_moe": GATED
    | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "head_dim": 32}
    | {"mlp_only_layers": [0]},
    "qwen3_moe normalised": GATED
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    | {"norm_topk_prob": True, "decoder_sparse_step": 2},
    "phi3": GATED
    | WINDOW
    | {"original_max_position_embeddings": 128, "rope_parameters": LONG_ROPE},
    "granite": GATED
    | {"embedding_multiplier": 3, "residual_multiplier": 0.6, "mlp_bias": True}
    | {"attention_multiplier": 0.1, "logits_scaling": 0.8},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": GEMMA_3,
    "gpt2": ANY,
    "opt": ANY | {"ffn_dim": 96},
    "gpt_neox": ANY
    | {"intermediate_size": 96}
    | {"rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5}},
    "gpt_neox sequential": ANY
    | {"intermediate_size": 96, "use_parallel_residual": False, "hidden_act": "gelu_fast"},
    "falcon": ANY,
    "falcon 40B": ANY | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon 11B": ANY
    | {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1},
    "falcon sequential": ANY | {"multi_query": False, "parallel_attn": False, "bias": True},
    "bloom": {"hidden_size": 96, "num_attention_heads": 6},
}
