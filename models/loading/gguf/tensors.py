"""Presents the tensors of a GGUF file under the names, and in the order, that transformers has.

A quantised matrix keeps its bytes, as MODULE.ggml_blocks beside MODULE.ggml_type, for the linear
method to unpack. Each of its rows is whole blocks, so rows can be reordered as they are.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baton.models.loading.gguf.configs import Config, read_model_config
from baton.models.loading.gguf.header import Header, LocalFile, StoredTensor, read_header
from baton.models.loading.mistral_tensors import Tensors
from baton.models.quantization.ggml_types import FLOATS, TYPES, WIDENED
from baton.proto.errors import SetupError

_log = logging.getLogger(__name__)

_ROPE_TABLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_MLP = ("gate", "up", "down")
# Within a layer: a module's name, or a whole tensor's. "{}" is an expert's number.
_LLAMA = {
    "attn_norm": "input_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in _MLP},
}
_QK_NORM = {f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"}
_EXPERTS = {f"ffn_{each}_exps.weight": f"mlp.experts.{{}}.{each}_proj.weight" for each in _MLP}
_QWEN = {
    **_QK_NORM,
    **_EXPERTS,
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{each}_shexp": f"mlp.shared_expert.{each}_proj" for each in _MLP},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_QWEN3_5 = _QWEN | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_GEMMA = _QK_NORM | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
# By model type, what it has beside Llama's or in their place.
_LAYERS = {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": {
        **_GEMMA,
        **{name: own.removeprefix("mlp.") for name, own in _EXPERTS.items()},
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
    "gpt_oss": {
        **_EXPERTS,
        **{f"ffn_{each}_exps.bias": f"mlp.experts.{each}_proj_bias" for each in _MLP},
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
    },
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        **{
            f"ffn_{each}_exps.weight": f"block_sparse_moe.experts.{{}}.w{number}.weight"
            for each, number in zip(_MLP, (1, 3, 2), strict=True)
        },
    },
    "phi": {"attn_output": "self_attn.dense", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "qwen2_moe": _QWEN,
    "qwen3": _QK_NORM,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": _QWEN,
}
# In these a norm multiplies by one more than its weight, and GGUF stores the sum.
_NORMS_PLUS_ONE = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")


@dataclass(frozen=True)
class _View:
    """A stored tensor, and what turns it into that of transformers. It is read when sliced."""

    stored: StoredTensor
    rows: Tensor | None = None  # the stored index of each
    columns: Tensor | None = None
    finish: Callable[[Tensor], Tensor] | None = None

    @property
    def is_quantized(self) -> bool:
        return self.stored.type.name not in FLOATS

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape. If it is quantised, a row is measured in bytes."""
        count, *rest = self.stored.shape
        rest = [self.stored.size // count] if self.is_quantized else rest
        return count if self.rows is None else len(self.rows), *rest

    def __getitem__(self, index: Any) -> Tensor:
        dtype = getattr(torch, FLOATS.get(self.stored.type.name, "uint8"))
        tensor = torch.frombuffer(self.stored.read(), dtype=dtype).view(-1, *self.shape[1:])
        tensor = tensor if self.rows is None else tensor[self.rows]
        if self.columns is not None and not self.is_quantized:
            tensor = tensor[:, self.columns]
        return (self.finish(tensor.float()) if self.finish else tensor)[index]


def open_gguf(parts: Sequence[Path]) -> Tensors:
    header = read_header([LocalFile(part.resolve()) for part in parts])
    _log_widened(header)
    tensors = Tensors()
    for name, view in _views(header, read_model_config(header)):
        if not view.is_quantized:
            tensors[name] = view.shape, view
            continue
        if len(view.stored.shape) != 2 or view.finish or not name.endswith(".weight"):
            raise SetupError(f"{name} in {header.name} is quantised, and only a matrix may be")
        module = name.removesuffix("weight")
        tensors[f"{module}ggml_blocks"] = view.shape, view
        tensors[f"{module}ggml_type"] = (1,), torch.tensor([view.stored.type.value])
        if view.columns is not None:
            tensors[f"{module}ggml_columns"] = (len(view.columns),), view.columns
    for name in [name for name in tensors if name.endswith("experts.gate_proj_bias")]:  # gpt-oss
        gates, ups = (tensors.get(name.replace("gate_", f"{each}_")) for each in ("gate", "up"))
        if gates and ups and gates[0] == ups[0]:
            both = torch.stack((gates[1][...], ups[1][...]), dim=-1).flatten(-2)
            tensors[name.replace("gate_", "gate_up_")] = tuple(both.shape), both
    return tensors


def _views(header: Header, config: Config) -> Iterator[tuple[str, _View]]:
    model_type, architecture = config["model_type"], header.metadata["general.architecture"]
    final_norm = "model.final_layernorm" if model_type == "phi" else "model.norm"
    outside = _OUTSIDE_LAYERS | {"output_norm": final_norm}
    inside = _LLAMA | _LAYERS.get(model_type, {})
    for whole_name, whole in header.tensors.items():
        layer = re.fullmatch(r"blk\.(\d{1,9})\.(.+)", whole_name)
        if whole_name in _ROPE_TABLES or (layer and int(layer[1]) >= config["num_hidden_layers"]):
            continue
        names, prefix = (inside, f"model.layers.{layer[1]}.") if layer else (outside, "")
        try:
            for name, view in _unfused(layer[2] if layer else whole_name, whole, config, names):
                module, _, kind = name.rpartition(".")
                if name not in names and (module not in names or kind not in ("weight", "bias")):
                    raise ValueError(f"Baton knows no such tensor in {architecture}")
                own = prefix + (names.get(name) or f"{names[module]}.{kind}")
                yield from _each_expert(own, _restored(own, view, config, architecture))
        except ValueError as error:
            raise SetupError(f"{whole_name!r:.80} in {header.name}: {error}") from error


def _unfused(
    name: str, stored: StoredTensor, config: Config, known: dict[str, str]
) -> Iterator[tuple[str, _View]]:
    """Takes apart what some files hold in one tensor."""
    module, _, kind = name.partition(".")
    if module == "attn_qkv" and module not in known:
        heads, dim = config["num_attention_heads"], config["head_dim"]
        queries, keys = heads * dim, config["num_key_value_heads"] * dim
        _expect(stored.shape[0], queries + 2 * keys)
        bounds = 0, queries, queries + keys, queries + 2 * keys
        for at, each in enumerate("qkv"):
            yield f"attn_{each}.{kind}", _View(stored.rows(*bounds[at : at + 2]))
    elif module == "ffn_gate_up_exps" and len(stored.shape) == 3:
        gates, ups = torch.arange(stored.shape[1] // 2 * 2).chunk(2)
        yield f"ffn_gate_exps.{kind}", _View(stored, gates)
        yield f"ffn_up_exps.{kind}", _View(stored, ups)
    elif module == "ssm_ba" and "ssm_beta" in known:  # Qwen3-Next: b, then a, for each key head
        _expect(stored.shape[0], 2 * config["linear_num_value_heads"])
        rows = torch.arange(stored.shape[0]).view(config["linear_num_key_heads"], 2, -1)
        yield f"ssm_beta.{kind}", _View(stored, rows[:, 0].flatten())
        yield f"ssm_alpha.{kind}", _View(stored, rows[:, 1].flatten())
    else:
        yield name, _View(stored)


def _restored(name: str, view: _View, config: Config, architecture: str) -> _View:
    """Undoes what llama.cpp's converter does to the tensor that transformers calls `name`."""
    stored, module = view.stored, name.removesuffix(".weight").removesuffix(".bias")
    if architecture in ("llama", "mistral3") and module.endswith(("q_proj", "k_proj")):
        # From RoPE's pairs side by side to pairs half a head apart.
        heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        _expect(stored.shape[0], heads * (config["head_dim"] // 2 * 2))
        return replace(view, rows=_transposed(heads, -1, 2, 1, count=stored.shape[0]))
    if architecture.startswith("qwen35") and ".linear_attn." in name and "norm" not in name:
        view = _values_by_key_head(module, view, config)
    if module.endswith("norm") and config["model_type"] in _NORMS_PLUS_ONE:
        return view if ".linear_attn." in name else replace(view, finish=lambda gain: gain - 1)
    if module.endswith("A_log"):
        return replace(view, finish=lambda rate: rate.neg().log())
    # Dimensions of size one are dropped.
    if module.endswith("conv1d"):
        return replace(view, stored=replace(stored, shape=(stored.shape[0], 1, *stored.shape[1:])))
    if module.endswith("shared_expert_gate"):
        return replace(view, stored=replace(stored, shape=(1, stored.weights)))
    return view


def _values_by_key_head(module: str, view: _View, config: Config) -> _View:
    """Reorders a tensor so that the value heads of each key head are together.

    Qwen3.5's files have the first value head of every key head, then the second, and so on.
    """
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if heads % key_heads:
        raise ValueError("the value heads are not a multiple of the key heads")
    is_scalar = module.endswith(("_a", "_b", "A_log", "dt_bias"))
    size = heads * (1 if is_scalar else config["linear_value_head_dim"])
    has_keys = module.endswith(("qkv", "conv1d"))
    before = 2 * key_heads * config["linear_key_head_dim"] if has_keys else 0
    is_output = module.endswith("out_proj")
    _expect(view.stored.shape[-1 if is_output else 0], before + size)
    order = _transposed(1, heads // key_heads, key_heads, -1, count=size)
    if is_output:
        return replace(view, columns=order)
    return replace(view, rows=torch.cat((torch.arange(before), before + order)))


def _transposed(*shape: int, count: int) -> Tensor:
    return torch.arange(count).view(shape).transpose(1, 2).flatten()


def _each_expert(name: str, view: _View) -> Iterator[tuple[str, _View]]:
    """A tensor that stacks the experts, as a module for each. Any other stays as it is."""
    if "{}" not in name:
        yield name, view
        return
    _expect(len(view.stored.shape), 3, "dimensions")
    for number in range(view.stored.shape[0]):
        one = replace(view.stored.rows(number, number + 1), shape=view.stored.shape[1:])
        yield name.format(number), replace(view, stored=one)


def _expect(found: int, wanted: int, unit: str = "rows") -> None:
    if found != wanted:
        raise ValueError(f"it has {found} {unit}, not {wanted}")


def _log_widened(header: Header) -> None:
    wider = [each for each in header.tensors.values() if each.type.name in WIDENED]
    if wider:
        _log.warning(
            "Baton has no products for %s, and holds them in more bits: about %.0f MiB in place "
            "of the file's %.0f MiB",
            ", ".join(sorted({each.type.name for each in wider})),
            sum(each.weights * TYPES[each.type.name] for each in wider) / 2**23,
            sum(each.size for each in wider) / 2**20,
        )
