"""Older families that transformers has. Those that it lacks are in `tests/models/unadopted.py`."""

from tests.models.cases import ANY, GATED, WINDOW
from tests.support.checkpoints import CONTEXT

ROPE = {"rope_parameters": {"rope_theta": 300.0}}
MPT = {"max_seq_len": CONTEXT, "hidden_size": 96, "num_attention_heads": 6}

CONFIGS = {
    "gptj": ANY | {"rotary_dim": 4, "n_inner": 96},
    "gpt_bigcode": ANY,
    "gpt_bigcode multi-head": ANY | {"multi_query": False},
    "mpt": MPT | {"attn_config": {"clip_qkv": 2.0, "softmax_scale": 0.2}},
    "phi": GATED | {"rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.25}},
    "cohere": GATED | ROPE | {"use_qk_norm": True, "logit_scale": 0.5},
    "cohere2": GATED | ROPE | WINDOW | {"sliding_window_pattern": 2, "logit_scale": 0.5},
    # transformers rounds ALiBi's biases to bfloat16. With four heads, that changes none up to 256.
    "falcon RW": ANY | {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    "opt 350m": ANY | {"ffn_dim": 96, "do_layer_norm_before": False, "word_embed_proj_dim": 32},
}
