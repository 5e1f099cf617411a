"""Turns a prompt's final hidden states into an embedding, as sentence-transformers does.

A checkpoint's `modules.json` lists the steps: the Transformer, a Pooling, then any Dense and
Normalize modules. Without that file, the embedding is the state of the last token.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from baton.models.loading.config_files import read_config
from baton.models.loading.hub import list_modules
from baton.models.loading.sources import WeightSource
from baton.proto.errors import SetupError

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# Older configs have a switch for each mode. Several modes are concatenated in this order.
_MODE_SWITCHES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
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


class EmbeddingHead:
    """Pools each prompt chunk by chunk, in float32, keeping a running total for its row."""

    def __init__(
        self, folder: Path, hidden_size: int, open_weights: Callable[[Path], WeightSource]
    ):
        self.refusal = ""  # why the checkpoint gives no embeddings. It may still generate text.
        self.identity: list[str] = []  # all that decides an embedding, given the hidden states
        self._modes: list[PoolingMode] = ["lasttoken"]
        self._layers: list[Callable[[Tensor], Tensor]] = []
        self._totals: dict[int, list[Tensor]] = {}  # by row: one `[hidden]` for each mode
        try:
            if modules := list_modules(folder):
                self._load(folder, modules, hidden_size, open_weights)
        except SetupError as error:
            self.refusal = f"this checkpoint's modules.json cannot be followed: {error}"

    @property
    def reads_all_tokens(self) -> bool:
        """True if every token of a prompt must be computed, since no cache keeps their states."""
        return self._modes != ["lasttoken"]

    def add(self, row: int, start: int, states: Tensor) -> None:
        """Pools `states`, `[tokens, hidden]`, from position `start` on. At 0 a row starts anew."""
        totals = [_reduce(mode, start, states.float()) for mode in self._modes]
        if start:
            totals = list(map(_merge, self._modes, self._totals[row], totals))
        self._totals[row] = totals

    def embed(self, row: int, length: int, last_state: Tensor) -> Tensor:
        """The embedding of a prompt. If `reads_all_tokens`, all its chunks have been added."""
        totals = self._totals.pop(row) if self.reads_all_tokens else [last_state.float()]
        divisors = {
            "mean": length,
            "mean_sqrt_len_tokens": length**0.5,
            "weightedmean": length * (length + 1) / 2,
        }
        pairs = zip(self._modes, totals, strict=True)
        vector = torch.cat([total / divisors.get(mode, 1) for mode, total in pairs])
        for layer in self._layers:
            vector = layer(vector)
        return vector

    def _load(
        self,
        folder: Path,
        modules: list[tuple[str, str]],
        hidden_size: int,
        open_weights: Callable[[Path], WeightSource],
    ) -> None:
        for index, (kind, _) in enumerate(modules):
            if kind not in (["Transformer"], ["Pooling"], ["Dense", "Normalize"])[min(index, 2)]:
                raise SetupError(f"{kind} is not supported as module {index}")
        if len(modules) < 2:
            raise SetupError("it names no Pooling module")
        name = "sentence_bert_config.json"
        if (folder / name).exists() and read_config(folder, name).get("do_lower_case"):
            raise SetupError(f"do_lower_case in {name} is not supported")
        self._modes = _pooling_modes(folder / modules[1][1])
        self.identity += self._modes
        width = hidden_size * len(self._modes)
        for kind, path in modules[2:]:
            if kind == "Normalize":
                if path and (folder / path / "config.json").exists():
                    _module_config(folder / path, _VectorConfig)
                self._layers.append(partial(F.normalize, dim=0))
                self.identity.append(kind)
            else:
                config = _module_config(folder / path, _DenseConfig)
                weights = open_weights(folder / path)
                self._layers.append(_dense(config, weights, width))
                self.identity += [msgspec.json.encode(config).decode(), weights.digest()]
                width = config.out_features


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


def _dense(config: _DenseConfig, weights: WeightSource, inputs: int) -> Callable[[Tensor], Tensor]:
    if not (activation := _ACTIVATIONS.get(config.activation_function)):
        raise SetupError(f"the activation {config.activation_function} is not supported")
    if config.use_residual:
        raise SetupError("use_residual in a Dense module is not supported")
    weight = weights.read("linear.weight", (config.out_features, inputs)).float()
    bias = weights.read("linear.bias", (config.out_features,)).float() if config.bias else None
    return lambda vector: activation(F.linear(vector, weight, bias))


def _reduce(mode: PoolingMode, start: int, states: Tensor) -> Tensor:
    """One chunk's total. It is never a view, which would keep all of a step's states alive."""
    match mode:
        case "cls":
            return states[0].clone()
        case "lasttoken":
            return states[-1].clone()
        case "max":
            return states.amax(0)
        case "weightedmean":  # a token's weight is its position, counted from 1
            weights = torch.arange(start + 1, start + 1 + len(states), device=states.device)
            return (states * weights[:, None]).sum(0)
        case "mean" | "mean_sqrt_len_tokens":
            return states.sum(0)


def _merge(mode: PoolingMode, earlier: Tensor, later: Tensor) -> Tensor:
    match mode:
        case "cls":
            return earlier
        case "lasttoken":
            return later
        case "max":
            return earlier.maximum(later)
        case "mean" | "mean_sqrt_len_tokens" | "weightedmean":
            return earlier + later
