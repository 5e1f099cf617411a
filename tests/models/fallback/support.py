"""Tiny configs of model types that have no family."""

import json

from transformers import AutoConfig

from tests.models.cases import COMMON, GATED, WINDOW

SMALL = {"max_num_batched_tokens": 40, "num_blocks": 80, "max_num_seqs": 2}
EXPERTS = GATED | {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
CONFIGS = {
    # Its norms span all heads, so its `tp_plan` gathers the queries and keys.
    "olmo2": GATED,
    "exaone4": GATED | WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "stablelm": GATED | {"use_qkv_bias": True, "qk_layernorm": True},  # it has no `tp_plan`
    # A tied head with a scale, and a QK-norm that its `tp_plan` forgets to divide.
    "cohere": GATED | {"use_qk_norm": True, "logit_scale": 0.5},
    "qwen2_moe": EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 32},
    # Values narrower than keys, and a router with a sigmoid, groups and a stored bias.
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
    # Its checkpoints have other names than its modules, and all experts in two tensors.
    "granitemoe": GATED | {"num_local_experts": 4, "logits_scaling": 0.8},
}


def config_of(model_type, **overrides):
    fields = json.loads(json.dumps(COMMON | CONFIGS.get(model_type, GATED) | overrides))
    return AutoConfig.for_model(model_type, **fields)
