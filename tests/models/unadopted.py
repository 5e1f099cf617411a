"""Checkpoints of the families that transformers lacks, in their published layouts.

Each is a random model of transformers that computes the same, with its tensors renamed and packed,
and with the keys that the makers' config.json has. The oracle reads the original, from the
subfolder `equivalent`.
"""

import json
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from tests.models.cases import ANY, COMMON, GATED
from tests.models.support import save_random
from tests.support.checkpoints import CONTEXT, VOCAB_SIZE, save_byte_tokenizer
from tests.support.oracle import reference_model

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


class Layout(NamedTuple):
    code: str  # the class that the config names
    config: dict  # as published
    equivalent: dict  # the config for transformers
    renamed: tuple[tuple[str, str], ...] = ()  # parts of names, replaced in turn
    qkv: str = ""
    qkv_groups: int = 1


def rope(theta, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta} | more}


EPS = {"rms_norm_eps": 0.01}
LLAMA = COMMON | GATED | EPS | {"model_type": "llama"}
MULTI_HEAD = LLAMA | {"num_key_value_heads": 4}
BAICHUAN = COMMON | EPS | {"model_type": "baichuan", "intermediate_size": 96}
BAICHUAN_2 = {"vocab_size": 125_696, "hidden_size": 32, "num_attention_heads": 2}
SIX_HEADS = {"hidden_size": 96, "num_attention_heads": 6}
LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": CONTEXT}
LONG_ROPE |= dict.fromkeys(("short_factor", "long_factor"), (1.0, 1.5, 2, 3, 4, 6, 8, 9))
CHATGLM = Layout(
    "modeling_chatglm.ChatGLMForConditionalGeneration",
    {"model_type": "chatglm", "hidden_size": 64, "num_layers": 2, "ffn_hidden_size": 96}
    | {"num_attention_heads": 4, "kv_channels": 32, "padded_vocab_size": VOCAB_SIZE}
    | {"multi_query_attention": True, "multi_query_group_num": 2, "add_qkv_bias": True}
    | {"seq_length": CONTEXT, "layernorm_epsilon": 0.01, "rope_ratio": 50, "original_rope": True},
    LLAMA | {"model_type": "glm", "head_dim": 32} | rope(5e5),
    (
        ("model.embed_tokens", "transformer.embedding.word_embeddings"),
        ("model.layers", "transformer.encoder.layers"),
        ("model.norm", "transformer.encoder.final_layernorm"),
        ("lm_head", "transformer.output_layer"),
        ("self_attn.o_proj", "self_attention.dense"),
        ("gate_up_proj", "dense_h_to_4h"),
        ("down_proj", "dense_4h_to_h"),
    ),
    "self_attention.query_key_value",
)

LAYOUTS = {
    "aquila": Layout(
        "modeling_aquila.AquilaForCausalLM",
        LLAMA | {"model_type": "aquila", "rope_scaling": {"type": "linear", "factor": 4.0}},
        LLAMA | rope(1e4, rope_type="linear", factor=4.0),
    ),
    "baichuan 7B": Layout(
        "modeling_baichuan.BaiChuanForCausalLM", BAICHUAN | ANY, MULTI_HEAD, qkv="self_attn.W_pack"
    ),
    "baichuan": Layout(  # 13B. RoPE that is stretched this far turns nothing.
        "modeling_baichuan.BaichuanForCausalLM",
        BAICHUAN | SIX_HEADS | {"model_max_length": CONTEXT},
        LLAMA | SIX_HEADS | {"num_key_value_heads": 6} | rope(1e4, rope_type="linear", factor=1e30),
        qkv="self_attn.W_pack",
    ),
    "baichuan 2": Layout(
        "modeling_baichuan.BaichuanForCausalLM",
        BAICHUAN | BAICHUAN_2 | ANY,
        LLAMA | BAICHUAN_2,
        qkv="self_attn.W_pack",
    ),
    "chatglm": CHATGLM,
    "chatglm 2-32k": CHATGLM._replace(
        config=CHATGLM.config | {"rope_ratio": 16, "seq_length": 32768},
        equivalent=CHATGLM.equivalent | rope(1e4, rope_type="linear", factor=16.0),
    ),
    "internlm2": Layout(
        "modeling_internlm2.InternLM2ForCausalLM",
        LLAMA
        | {"model_type": "internlm2", "bias": False, "rope_theta": 300}
        | {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "attn_implementation": "eager"},
        LLAMA | rope(300.0),
        (
            ("embed_tokens", "tok_embeddings"),
            ("lm_head", "output"),
            ("input_layernorm", "attention_norm"),
            ("post_attention_layernorm", "ffn_norm"),
            ("self_attn.o_proj", "attention.wo"),
            ("mlp.gate_proj", "feed_forward.w1"),
            ("mlp.down_proj", "feed_forward.w2"),
            ("mlp.up_proj", "feed_forward.w3"),
        ),
        "attention.wqkv",
        qkv_groups=2,
    ),
    "minicpm": Layout(  # it has no model_type
        "modeling_minicpm.MiniCPMForCausalLM",
        COMMON
        | GATED
        | EPS
        | {"scale_emb": 3, "scale_depth": 0.9, "dim_model_base": 48, "rope_scaling": LONG_ROPE},
        LLAMA
        | {"model_type": "granite", "tie_word_embeddings": True, "attention_multiplier": 0.25}
        | {"embedding_multiplier": 3, "residual_multiplier": 0.9 / 2**0.5, "logits_scaling": 4 / 3}
        | rope(1e4, **LONG_ROPE),
    ),
    "qwen": Layout(
        "modeling_qwen.QWenLMHeadModel",
        {"model_type": "qwen", "vocab_size": VOCAB_SIZE, "hidden_size": 64, "num_hidden_layers": 2}
        | {"num_attention_heads": 4, "kv_channels": 16, "intermediate_size": 192, "no_bias": True}
        | {"seq_length": CONTEXT, "max_position_embeddings": 8192, "layer_norm_epsilon": 0.01}
        | {"rotary_emb_base": 300, "rotary_pct": 1.0, "use_dynamic_ntk": True},
        MULTI_HEAD | {"model_type": "qwen2"} | rope(300.0),
        (
            ("model.embed_tokens", "transformer.wte"),
            ("model.layers", "transformer.h"),
            ("model.norm", "transformer.ln_f"),
            ("input_layernorm", "ln_1"),
            ("post_attention_layernorm", "ln_2"),
            ("self_attn.o_proj", "attn.c_proj"),
            ("up_proj", "w1"),
            ("gate_proj", "w2"),
            ("down_proj", "c_proj"),
        ),
        "attn.c_attn",
    ),
}


def save_published(folder, case):
    layout, original = LAYOUTS[case], folder / "equivalent"
    save_random(original, AutoConfig.for_model(**json.loads(json.dumps(layout.equivalent))))
    tensors = load_file(original / "model.safetensors")
    for name in [name for name in tensors if layout.qkv and QKV[0] in name]:
        parts = (tensors.pop(name.replace(QKV[0], each)) for each in QKV)
        groups = [part.unflatten(0, (layout.qkv_groups, -1)) for part in parts]
        tensors[name.replace(QKV[0], layout.qkv)] = torch.cat(groups, dim=1).flatten(0, 1)
    for old, new in layout.renamed:
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    module, name = layout.code.split(".")
    named = {"architectures": [name], "auto_map": {"AutoModelForCausalLM": layout.code}}
    (folder / "config.json").write_text(json.dumps(layout.config | named))
    (folder / f"{module}.py").write_text("raise SystemExit('the code was run')")
    save_byte_tokenizer(folder)

    # The oracle keeps this model, so it gets here what no config of transformers can say.
    model = reference_model(str(folder))
    if case == "baichuan":
        model.register_forward_pre_hook(_add_alibi, with_kwargs=True)
    if case == "baichuan 2":
        model.lm_head.weight.data = F.normalize(model.lm_head.weight.data)
    return folder


def _add_alibi(model, args, kwargs):
    length, heads = args[0].shape[1], model.config.num_attention_heads
    causal = torch.full((length, length), -torch.inf).triu(1)
    alibi = build_alibi_tensor(torch.ones(1, length), heads, torch.float32)
    return args, kwargs | {"attention_mask": (causal + alibi)[None]}
