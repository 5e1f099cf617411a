"""Reads the head that a checkpoint's `modules.json` describes, as sentence-transformers does.

That file lists the steps: the Transformer, a Pooling, then any Dense and Normalize modules.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
import torch
import torch.nn.functional as F

from baton.models.heads.pooling import Layer, PoolingHead, PoolingMode
from baton.models.loading.config_files import read_config
from baton.models.loading.sources import WeightSource
from baton.proto.errors import SetupError

OpenWeights = Callable[[Path], WeightSource]

# Older configs have a switch for each mode. Several modes are concatenated in this order.
_MODE_SWITCHES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Layer] = {
    "torch.nn.modules.linear.Identity": lambda x: x,
    "torch.nn.modules.activation.Tanh": torch.tanh,
    "torch.nn.modules.activation.ReLU": F.relu,
    "torch.nn.modules.activation.GELU": F.gelu,
    "torch.nn.modules.activation.SiLU": F.silu,
    "torch.nn.modules.activation.Sigmoid": torch.sigmoid,
}
_Config = TypeVar("_Config")


class _PoolingConfig(msgspec.Struct):
    pooling_mode: PoolingMode | list[PoolingMode] = []


class _VectorConfig(msgspec.Struct, kw_only=True):
    """Config of a module after the pooling. One that works on single tokens is refused."""

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _DenseConfig(_VectorConfig, kw_only=True):
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False


def load_modules(
    folder: Path, modules: list[tuple[str, str]], hidden_size: int, open_weights: OpenWeights
) -> tuple[PoolingHead, list[str]]:
    """The head, and all that decides its vectors, given the hidden states.

    A last Normalize is left to the gateway, since a request may do without it.
    """
    for index, (kind, _) in enumerate(modules):
        if kind not in (["Transformer"], ["Pooling"], ["Dense", "Normalize"])[min(index, 2)]:
            raise SetupError(f"{kind} is not supported as module {index}")
    if len(modules) < 2:
        raise SetupError("it names no Pooling module")
    modes = _pooling_modes(folder / modules[1][1])
    layers: list[Layer] = []
    identity, width = list[str](modes), hidden_size * len(modes)
    for kind, path in modules[2:]:
        if kind == "Normalize":
            if path and (folder / path / "config.json").exists():
                _module_config(folder / path, _VectorConfig)
            layers.append(F.normalize)
            identity.append(kind)
        else:
            config = _module_config(folder / path, _DenseConfig)
            weights = open_weights(folder / path)
            layers.append(_dense(config, weights, width))
            identity += [msgspec.json.encode(config).decode(), weights.digest()]
            width = config.out_features
    return PoolingHead(modes, layers[:-1] if modules[-1][0] == "Normalize" else layers), identity


def _module_config(folder: Path, kind: type[_Config]) -> _Config:
    try:
        return msgspec.convert(read_config(folder), kind)
    except msgspec.ValidationError as error:
        raise SetupError(f"{folder.name}/config.json is not supported: {error}") from error


def _pooling_modes(folder: Path) -> list[PoolingMode]:
    if named := _module_config(folder, _PoolingConfig).pooling_mode:
        return named if isinstance(named, list) else [named]
    config = read_config(folder)
    return [mode for switch, mode in _MODE_SWITCHES.items() if config.get(switch)] or ["mean"]


def _dense(config: _DenseConfig, weights: WeightSource, inputs: int) -> Layer:
    if not (activation := _ACTIVATIONS.get(config.activation_function)):
        raise SetupError(f"the activation {config.activation_function} is not supported")
    if config.use_residual:
        raise SetupError("use_residual in a Dense module is not supported")
    weight = weights.read("linear.weight", (config.out_features, inputs)).float()
    bias = weights.read("linear.bias", (config.out_features,)).float() if config.bias else None
    return lambda vectors: activation(F.linear(vectors, weight, bias))
