"""Baton's linear layers and experts, as the `forward` of transformers' modules."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations import moe

from baton.kernels.experts.routing import Router
from baton.models.fallback.plan import Split
from baton.models.layers.linear import ColumnLinear, Projection, RowLinear
from baton.models.layers.loader import Loader
from baton.models.mlp.expert_weights import load_experts
from baton.models.traits import ExpertsSpec
from baton.proto.errors import SetupError

Forward = Callable[[Tensor], Tensor]


def on_rows(function: Forward, dtype: torch.dtype) -> Forward:
    """Makes a function of `[tokens, inputs]` take any leading dimensions."""

    def forward(x: Tensor) -> Tensor:
        y = function(x.reshape(-1, x.shape[-1]).to(dtype).contiguous())
        return y.view(*x.shape[:-1], y.shape[-1])

    return forward


def split_linear(load: Loader, module: nn.Linear, split: Split) -> Forward:
    inputs, outputs, bias = module.in_features, module.out_features, module.bias is not None
    if split.style == "rowwise":
        return RowLinear(load, inputs, split.part, outputs, bias)
    return ColumnLinear(load, inputs, Projection("", outputs, split.part), bias=bias)


def gathered_linear(load: Loader, module: nn.Linear) -> Forward:
    """A linear layer's `forward` in which each rank computes some outputs and receives the rest.

    That is right for any layer.
    """
    shard, part = load.shard, load.shard.part(module.out_features)
    own = split_linear(load, module, Split("colwise", part))
    padding = (part.start, module.out_features - part.stop)
    return own if shard.size == 1 else lambda x: shard.all_reduce(F.pad(own(x), padding))


def is_experts(module: nn.Module) -> bool:
    """True for a module that transformers has marked with `use_experts_implementation`."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def why_experts_differ(module: Any) -> str | None:
    """What sets a module's experts apart from those of our kernel, if anything does."""
    if module.has_bias or getattr(module, "has_post_expert_norm", False):
        return "have biases or norms"
    if module.is_transposed or not module.is_concatenated:
        return "are stored transposed or interleaved"
    x = torch.linspace(-20, 20, 41)
    is_gated = module.has_gate and type(module)._apply_gate is moe._default_apply_gate
    if not (is_gated and torch.allclose(module.act_fn(x), F.silu(x))):
        return "are not SiLU-gated MLPs"
    return None


def routed_experts(load: Loader, module: Any, top_k: int) -> Callable[..., Tensor]:
    """A `forward` for the experts under `load`. The model's own router chooses and weighs them."""
    if load.exchange:
        raise SetupError(
            "replicas cannot divide the experts of a model that transformers' code runs: "
            "leave out --data-parallel-size or --enable-expert-parallel"
        )
    count, hidden, inner = module.down_proj.shape
    spec = ExpertsSpec(num_experts=count, top_k=top_k, intermediate_size=inner, renormalize=True)
    if not load.weights.lacks(f"{load.prefix}0.w1"):
        spec = replace(spec, gate="w1", up="w3", down="w2")
    experts = load_experts(load, spec, hidden, Router(top_k, renormalize=True))
    mix, shard = load.products.mix_experts, load.shard

    def forward(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        # The kernel routes by logits. The softmax of these is the weights, divided by their sum.
        weights = weights.float().clamp(min=1e-30)
        logits = weights.new_full((len(x), count), -torch.inf)
        logits.scatter_(1, chosen.long(), weights.log())
        mixed = mix(x.contiguous(), logits, experts, None) * weights.sum(dim=1, keepdim=True)
        return shard.all_reduce(mixed.to(x.dtype))

    return forward
