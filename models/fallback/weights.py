"""Fills a skeleton with one rank's weights."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from baton.models.fallback.modules import (
    Forward,
    gathered_linear,
    on_rows,
    routed_experts,
    split_linear,
)
from baton.models.fallback.plan import Plan
from baton.models.fallback.spec import refusal
from baton.models.heads.lm_head import LMHead
from baton.models.layers.linear import ColumnLinear
from baton.models.layers.loader import Loader


def load_weights(root: Any, load: Loader, plan: Plan, hidden_size: int) -> None:
    """Gives linear layers and experts a `forward` of ours, and all other modules their tensors."""
    load = replace(load, weights=load.weights.renamed(_Renaming(root)))
    tensors, head = _Tensors(root, load), root.get_output_embeddings()
    for name, module in root.named_modules():
        if name in plan.experts:
            module.forward = routed_experts(load / name, module, plan.experts[name])
        elif name in plan.linears and not tensors.needs_float32(f"{name}.weight"):
            if module is head:
                forward = _lm_head(load, name, module, tensors)
            else:
                forward = _linear(load, name, module, plan, hidden_size)
            module.forward = on_rows(forward, load.weights.dtype)
        else:
            tensors.fill(name, module)


def _linear(load: Loader, name: str, module: nn.Linear, plan: Plan, hidden_size: int) -> Forward:
    is_split = name.rpartition(".")[0] in plan.split_blocks
    if is_split and (split := plan.split(name, module, load.shard)):
        return split_linear(load / name, module, split)
    if name in plan.styles or module.out_features >= hidden_size:
        return gathered_linear(load / name, module)
    # Such as a router: too small to be worth a collective.
    shape = module.in_features, module.out_features
    return ColumnLinear.replicated(load, name, *shape, bias=module.bias is not None)


def _lm_head(load: Loader, name: str, module: nn.Linear, tensors: "_Tensors") -> Forward:
    if tensors.stored_name(f"{name}.weight") == f"{name}.weight":
        return gathered_linear((load / name).unrounded, module)
    # It is tied to the embedding, which every rank holds whole.
    part, table = load.shard.part(module.out_features), tensors.parameter(f"{name}.weight")
    head = LMHead(load, lambda: table[part.start : part.stop], module.out_features)
    if module.bias is None:
        return head
    bias = tensors.parameter(f"{name}.bias")
    return lambda x: head(x) + bias


class _Tensors:
    """Reads whole parameters and buffers. Parameters that the model ties are read once."""

    def __init__(self, root: Any, load: Loader) -> None:
        self._load, self._read = load, dict[str, Tensor]()
        self._meta = dict(root.named_parameters(remove_duplicate=False))
        self._names: dict[int, list[str]] = defaultdict(list)  # of each parameter, by its id
        for name, parameter in self._meta.items():
            self._names[id(parameter)].append(name)
        self._float32 = list(root._keep_in_fp32_modules_strict or ())
        if load.weights.dtype == torch.float16:
            self._float32 += root._keep_in_fp32_modules or ()

    def needs_float32(self, name: str) -> bool:
        is_wide = self._load.weights.dtype == torch.float32
        return not is_wide and any(re.search(pattern, name) for pattern in self._float32)

    def stored_name(self, name: str) -> str:
        """`name` if the checkpoint has it, or else the name of a parameter tied to it."""
        tied = self._names[id(self._meta[name])]
        return next(filter(self._load.has, (name, *tied)), tied[0])

    def parameter(self, name: str) -> Tensor:
        load, name = self._load, self.stored_name(name)
        if name not in self._read:
            shape = tuple(self._meta[name].shape)
            if load.has(name) and (len(shape) == 0 or self.needs_float32(name)):
                wanted = torch.float32 if self.needs_float32(name) else load.weights.dtype
                self._read[name] = load.weights.stored(name, shape).to(wanted)
            elif len(shape) < 2:
                self._read[name] = load.read(name, shape or (1,)).view(shape)
            else:
                (self._read[name],) = load.stored(name, lambda: [load.read(name, shape)])
        return self._read[name]

    def fill(self, name: str, module: nn.Module) -> None:
        """Gives the module itself, not its children, its tensors on the device."""
        weights, prefix = self._load.weights, f"{name}." if name else ""
        for key, _ in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, key, nn.Parameter(self.parameter(prefix + key), requires_grad=False))
        for key, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if key not in module._non_persistent_buffers_set and weights.has_buffer(prefix + key):
                wanted = torch.float32 if self.needs_float32(prefix + key) else buffer.dtype
                buffer = weights.stored(prefix + key, tuple(buffer.shape)).to(wanted)
            setattr(module, key, buffer.to(weights.device))
        for key, value in list(vars(module).items()):
            if isinstance(value, Tensor):
                setattr(module, key, value.to(weights.device))


class _Renaming:
    """From a tensor's name in a checkpoint to its name in the model, by transformers' rules."""

    def __init__(self, root: Any) -> None:
        rules = get_model_conversion_mapping(root)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._root, self._state = root, root.state_dict()

    def __call__(self, stored: str) -> str:
        is_converted = rename_source_key(stored, self._renamings, self._converters)[1] is not None
        # transformers stacks experts that are stored one by one. Ours are read as they are.
        if is_converted and not re.search(r"\.experts\.\d+\.", stored):
            raise refusal(self._root.config, f"{stored} must be converted as it loads")
        prefix = self._root.base_model_prefix
        name, _ = rename_source_key(stored, self._renamings, [], prefix, self._state)
        return stored if stored in self._state and name not in self._state else name
