"""Gated DeltaNet hybrids."""

from tests.models.cases import GATED

HYBRID = GATED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERTS |= {"shared_expert_intermediate_size": 48}

CONFIGS = {
    "qwen3_next": HYBRID | EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [1]},
    "qwen3_5_text": HYBRID | {"attention_bias": True, "tie_word_embeddings": True},
    "qwen3_5_moe_text": HYBRID | EXPERTS,
}
