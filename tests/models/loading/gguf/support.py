"""Writes a checkpoint as llama.cpp's converter does, under the `gguf` package's names for it."""

import json
import random
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

TYPES = gguf.GGMLQuantizationType
ARCHITECTURES = {"mixtral": "llama", "ministral3": "mistral3", "phi": "phi2", "gpt_oss": "gpt-oss"}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}


def write_gguf(folder, path, type_of=lambda name: "F32", metadata=(), vocabulary=None, **options):
    """`type_of` gives a matrix's type from its name in the checkpoint."""
    config = json.loads((folder / "config.json").read_text())
    kind = config["model_type"]
    architecture = ARCHITECTURES.get(kind) or kind.removesuffix("_text").replace("_", "")
    writer = gguf.GGUFWriter(path, architecture, **options)
    keys, tensors = _metadata(config, folder)
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    for key, value in (keys | _vocabulary(vocabulary or folder) | dict(metadata)).items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.array(tensor, np.float32))
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])
    for name, tensor in _stacked(load_file(folder / "model.safetensors")).items():
        stored = TYPES[type_of(name) if is_matrix(name, tensor) else "F32"]
        for own, data in _converted(name, tensor.float(), config, architecture):
            own = own if own.startswith("blk.") else names.get_name(own, (".weight", ".bias"))
            writer.add_tensor(own, gguf.quantize(data.contiguous().numpy(), stored), None, stored)
    return finish(writer, path)


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def is_matrix(name, tensor):
    return tensor.ndim > 1 and not re.search(r"conv1d|bias|gate\.weight|router", name)


def round_checkpoint(folder, type_of):
    """Replaces the matrices by their dequantised ones, which quantising again does not change."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if is_matrix(name, tensor):
            kind = TYPES[type_of(name)]
            rows = (tensor.mT if name.endswith("_proj") and "mlp" in name else tensor).numpy()
            rows[:] = gguf.dequantize(gguf.quantize(np.ascontiguousarray(rows), kind), kind)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def dequantize_llama(file, source, folder):
    """Saves a Llama's GGUF file as a checkpoint like `source`, by the `gguf` package alone."""
    folder.mkdir()
    config = json.loads((source / "config.json").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    stored, tensors = {each.name: each for each in gguf.GGUFReader(file).tensors}, {}
    for name in load_file(source / "model.safetensors"):
        each = stored[names.get_name(name, (".weight",))]
        tensors[name] = torch.tensor(gguf.dequantize(each.data, each.tensor_type))
        if heads := _rotated_heads(name, config):
            tensors[name] = _swapped(tensors[name], heads, -1, 2)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "float32"}))
    return folder


def varied_text(count, *more):
    pieces = [
        " ",
        "  ",
        "\n",
        "\n\n",
        "\t",
        "\r\n",
        " \n ",
        " " * 37,
        "\xa0",
        "...",
        "====",
        "//\n",
    ]
    pieces += ["Hello", "world", "HTTPServer", "don't", "I'LL", "1234567", "3.14", "self.spec", "_"]
    pieces += ["été", "e\u0301", "你好世界", "🙂", "👩\u200d👧", "привет", "नमस्ते", "مرحبا", *more]
    return "".join(random.Random(0).choices(pieces, k=count))


def _metadata(config, folder):
    """The architecture's keys, and the tensors that stand for keys."""
    keys = {
        key: next(filter(None, map(config.get, names.split())), None)
        for key, names in _KEYS.items()
    }
    rope = config.get("rope_parameters") or {"rope_theta": float(config["rope_theta"])}
    keys["rope.freq_base_swa"] = rope.get("sliding_attention", {}).get("rope_theta")
    rope, tensors = rope.get("full_attention", rope), {}
    keys |= {key: rope.get(name) for key, name in _ROPE_KEYS.items()}
    dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    keys["rope.dimension_count"] = int(dim * rope.get("partial_rotary_factor", 1))
    if (kind := rope.get("rope_type")) in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    elif kind == "llama3":
        scaled, _ = ROPE_INIT_FUNCTIONS[kind](AutoConfig.from_pretrained(folder))
        plain = rope["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
        tensors["rope_freqs.weight"] = (plain / scaled).tolist()
    elif kind == "longrope":
        _, scale = ROPE_INIT_FUNCTIONS[kind](AutoConfig.from_pretrained(folder))
        keys["rope.scaling.attn_factor"] = scale
        tensors = {f"rope_factors_{x}.weight": rope[f"{x}_factor"] for x in ("long", "short")}
    elif kind == "proportional":  # Gemma 4
        whole = AutoConfig.from_pretrained(folder)
        layers = [whole.per_layer_config[at] for at in range(config["num_hidden_layers"])]
        wide, own = layers[-1].head_dim, len(layers) - config["num_kv_shared_layers"]
        turning = int(wide * rope["partial_rotary_factor"] / 2)
        tensors["rope_freqs.weight"] = [1] * turning + [1e30] * (wide // 2 - turning)
        keys |= {"attention.key_length": wide, "attention.key_length_swa": dim}
        keys["attention.head_count_kv"] = [each.num_key_value_heads for each in layers]
        keys["attention.sliding_window_pattern"] = ["sliding" in x for x in config["layer_types"]]
        doubled = [config["use_double_wide_mlp"] and at >= own for at in range(len(layers))]
        keys["feed_forward_length"] = [config["intermediate_size"] * (1 + x) for x in doubled]
    if heads := config.get("linear_num_value_heads"):
        keys["ssm.inner_size"] = heads * config["linear_value_head_dim"]
    return keys, tensors


def _vocabulary(folder):
    """That of a byte-level BPE, which splits as SmolLM's does."""
    whole = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    added = {each["content"]: each["id"] for each in whole["added_tokens"]}
    ids = whole["model"]["vocab"] | added
    tokens, template = sorted(ids, key=ids.get), folder / "chat_template.jinja"
    merges = [x if isinstance(x, str) else " ".join(x) for x in whole["model"]["merges"]]
    keys = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "merges": merges or ["no merge"]}
    keys["token_type"] = [3 if token in added else 1 for token in tokens]
    keys |= {f"{role}_token_id": ids[config[f"{role}_token"]] for role in ("bos", "eos")}
    keys["add_bos_token"] = "single" in (whole["post_processor"] or {})
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.chat_template": config.get("chat_template") or template.read_text()
    }


def _stacked(tensors):
    groups = {}
    for name in sorted(tensors, key=lambda name: (len(name), name)):
        groups.setdefault(re.sub(r"experts\.\d+\.", "experts.", name), []).append(tensors[name])
    return {name: x[0] if name in tensors else torch.stack(x) for name, x in groups.items()}


def _rotated_heads(name, config):
    return config.get({"q": "num_attention_heads", "k": "num_key_value_heads"}.get(_plane(name)))


def _plane(name):
    return (match := re.search(r"\.([qk])_proj\.", name)) and match[1]


def _swapped(tensor, *shape):
    """With the rows cut into `shape`, and its second and third dimension swapped."""
    return tensor.unflatten(0, shape).transpose(1, 2).reshape(tensor.shape)


def _converted(name, tensor, config, architecture):
    """Pairs of a tensor and its name, as the package's map knows it or as it is in the file."""
    layer = re.sub(r"model.layers.(\d+).*", r"blk.\1.", name)
    if architecture in ("llama", "mistral3") and (heads := _rotated_heads(name, config)):
        tensor = _swapped(tensor, heads, 2, -1)
    plus_one = architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")
    if plus_one and name.endswith("norm.weight") and "linear_attn" not in name:
        tensor = tensor + 1
    if "linear_attn" in name:
        return _delta_net(name, tensor, config, layer)
    if architecture == "gpt-oss" and ".experts." in name:
        kind, tensor = ("bias", tensor) if name.endswith("bias") else ("weight", tensor.mT)
        halves = {"gate": tensor[:, ::2], "up": tensor[:, 1::2]}
        parts = halves if "gate_up" in name else {"down": tensor}
        return [(f"{layer}ffn_{part}_exps.{kind}", each) for part, each in parts.items()]
    own = {"router.scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"}
    own |= {f"experts.w{n}.weight": f"ffn_{x}_exps.weight" for n, x in enumerate(_MIXTRAL, 1)}
    for ending, stored in own.items():
        if name.endswith(ending):
            return [(layer + stored, tensor)]
    tensor = tensor[0] if "shared_expert_gate" in name else tensor
    return [(name if name.endswith(("weight", "bias")) else f"{name}.weight", tensor)]


_MIXTRAL = ("gate", "down", "up")


def _delta_net(name, tensor, config, layer):
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_dim, group = config["linear_key_head_dim"], values // keys
    if "qkvz" in name:
        widths = [key_dim] * 2 + [group * config["linear_value_head_dim"]] * 2
        *qkv, z = (x.flatten(0, 1) for x in tensor.unflatten(0, (keys, -1)).split(widths, dim=1))
        return [(f"{layer}attn_qkv.weight", torch.cat(qkv)), (f"{layer}attn_gate.weight", z)]
    tensor = -tensor.exp() if "A_log" in name else tensor[:, 0] if "conv1d" in name else tensor
    if config["model_type"] != "qwen3_next" and "norm" not in name:
        before = 2 * keys * key_dim if "qkv" in name or "conv1d" in name else 0
        rows = tensor.T if "out_proj" in name else tensor
        rows = torch.cat((rows[:before], _swapped(rows[before:], 1, keys, group, -1)))
        tensor = rows.T if "out_proj" in name else rows
    return [(name.replace("dt_bias", "dt_proj.bias"), tensor)]
