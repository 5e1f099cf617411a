"""Runs the tower of a transformers model, whose text model is never given any weights."""

import copy
import threading
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from baton.kernels.linear.quantized import dense
from baton.models.layers.loader import Loader
from baton.models.towers.spec import TowerSpec


class Tower:
    """Runs the tower of a transformers model. It takes no memory until `load`: call that first."""

    def __init__(self, spec: TowerSpec, dtype: torch.dtype) -> None:
        self.spec, thread = spec, threading.get_ident()
        self.on_progress: Callable[[], None] = lambda: None  # called after each of its layers

        def to_meta(module: nn.Module, name: str, parameter: Tensor) -> Any:
            is_ours = threading.get_ident() == thread
            return nn.Parameter(parameter.to("meta"), requires_grad=False) if is_ours else None

        with nn.modules.module.register_module_parameter_registration_hook(to_meta):
            auto = getattr(transformers, spec.auto_class)
            self.root: Any = auto.from_config(copy.deepcopy(spec.config), dtype=dtype).eval()
        prefixes = tuple(f"{name}." for name in spec.modules)
        self._modules = {
            name: module
            for name, module in self.root.named_modules()
            if f"{name}.".startswith(prefixes)
        }
        own = (each for name in spec.modules for each in self._modules[name].parameters())
        self.weight_bytes = sum(each.numel() for each in own) * dtype.itemsize
        rules = get_model_conversion_mapping(self.root)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._names = dict.fromkeys(self.root.state_dict(), True)

    def name_of(self, stored: str) -> str:
        """A checkpoint's name for a tensor, as the model of transformers has it."""
        prefix = self.root.base_model_prefix
        name: str = rename_source_key(stored, self._renamings, [], prefix, self._names)[0]
        return stored if stored in self._names and name not in self._names else name

    def load(self, load: Loader) -> None:
        """Reads the weights, which must be under the names of `name_of`."""
        for name, module in self._modules.items():
            _fill(module, load.unrounded / name)
            for layer in module if isinstance(module, nn.ModuleList) else ():
                layer.register_forward_hook(lambda *_: self.on_progress())
        # transformers takes a model's device from its first parameter, whichever that is.
        for module in self.root.modules():
            for key, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_meta:
                    empty = torch.empty(0, dtype=parameter.dtype, device=load.weights.device)
                    setattr(module, key, nn.Parameter(empty, requires_grad=False))

    def __call__(self, modality: str, inputs: dict[str, Tensor]) -> Tensor:
        """One item's rows, as `[rows, spec.width]`."""
        return as_rows(self.features(modality, inputs).pooler_output)

    def features(self, modality: str, inputs: dict[str, Tensor]) -> Any:
        method = getattr(self.root.base_model, f"get_{modality}_features")
        return method(**inputs, return_dict=True)


def as_patches(picture: Tensor, config: Any) -> Tensor:
    """Cuts `[height, width, channels]` into Qwen's patches, those of one token after another.

    Each is `[channels * frames * side * side]`, where all frames are the picture.
    """
    merge, side, frames = config.spatial_merge_size, config.patch_size, config.temporal_patch_size
    height, width, channels = picture.shape
    squares = picture.view(height // (merge * side), merge, side, -1, merge, side, channels)
    patches = squares.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, channels, side * side)
    return patches.repeat(1, 1, frames).view(height * width // side**2, -1)


def as_rows(features: Tensor | list[Tensor]) -> Tensor:
    """Joins hidden states that come by picture or by tile, in a list or along a dimension."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])


def _fill(module: nn.Module, load: Loader) -> None:
    """Gives the module itself, not its children, its tensors on the device."""
    for key, meta in list(module.named_parameters(recurse=False)):
        if isinstance(module, nn.Linear) and key == "weight":  # which may be stored quantised
            outputs, inputs = meta.shape
            tensor = dense(load.matrix(outputs, inputs, range(outputs))).to(meta.dtype)
        elif meta.ndim or not load.has(key):
            tensor = load.read(key, tuple(meta.shape) or (1,)).view(meta.shape)
        else:
            tensor = load.weights.stored(load.prefix + key, ()).to(meta.dtype)
        setattr(module, key, nn.Parameter(tensor, requires_grad=False))
    for key, buffer in list(module.named_buffers(recurse=False)):
        if key not in module._non_persistent_buffers_set and load.weights.has_buffer(
            load.prefix + key
        ):
            buffer = load.weights.stored(load.prefix + key, tuple(buffer.shape)).to(buffer.dtype)
        setattr(module, key, buffer.to(load.weights.device))
