"""The dimensions of some published models, as configs without weights."""

import json
from pathlib import Path


def _sizes(vocab, hidden, inner, layers, heads, kv_heads, **more):
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    sizes = dict(zip(names.split(), (vocab, hidden, inner, layers, heads), strict=True))
    return sizes | {"num_key_value_heads": kv_heads, "max_position_embeddings": 131072} | more


SHAPES = {
    "Llama-3.1-8B": _sizes(128256, 4096, 14336, 32, 32, 8, model_type="llama"),
    "Llama-3.1-70B": _sizes(128256, 8192, 28672, 80, 64, 8, model_type="llama"),
    "Qwen3-0.6B": _sizes(
        151936, 1024, 3072, 28, 16, 8, model_type="qwen3", head_dim=128, tie_word_embeddings=True
    ),
    "Qwen3-4B": _sizes(
        151936, 2560, 9728, 36, 32, 8, model_type="qwen3", head_dim=128, tie_word_embeddings=True
    ),
    "Qwen3-14B": _sizes(151936, 5120, 17408, 40, 40, 8, model_type="qwen3", head_dim=128),
    "Qwen3-30B-A3B": _sizes(151936, 2048, 6144, 48, 32, 4, model_type="qwen3_moe", head_dim=128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "Qwen3.5-9B": _sizes(248320, 4096, 12288, 32, 16, 4, model_type="qwen3_5_text", head_dim=256)
    | {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "gpt-oss-20b": _sizes(201088, 2880, 2880, 24, 64, 8, model_type="gpt_oss", head_dim=64)
    | {"layer_types": ["sliding_attention", "full_attention"] * 12, "sliding_window": 128}
    | {"num_local_experts": 32, "num_experts_per_tok": 4}
    | {"quantization_config": {"quant_method": "mxfp4"}},
    "DeepSeek-V3": _sizes(129280, 7168, 18432, 61, 128, 128, model_type="deepseek_v3")
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    | {"kv_lora_rank": 512, "q_lora_rank": 1536, "first_k_dense_replace": 3},
}


def write_config(folder, name):
    """Writes that model's config.json, and returns the folder as a MODEL."""
    Path(folder, "config.json").write_text(json.dumps(SHAPES[name] | {"dtype": "bfloat16"}))
    return str(folder)
