"""The router of a mixture of experts: its product, and the rule that chooses experts from it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.experts.routing import Router
from baton.kernels.linear.quantized import dense
from baton.models.layers.linear import ColumnLinear
from baton.models.layers.loader import Loader
from baton.models.traits import ExpertsSpec


def load_router(load: Loader, spec: ExpertsSpec) -> Router:
    """The rule for routing. `load` is at the block that `spec` describes."""
    router, shape = spec.router, (spec.num_experts,)
    bias = load.float32.read(router.selection_bias, shape) if router.selection_bias else None
    scales = None
    if router.expert_scales:
        scales = load.float32.read(router.expert_scales, shape) * router.scale
    elif router.scale != 1:
        scales = torch.full(shape, router.scale, dtype=torch.float32, device=load.weights.device)
    groups = (router.num_groups, router.top_groups, router.group_top_k)
    if router.top_groups == router.num_groups:
        groups = (1, 1, 1)
    return Router(spec.top_k, spec.renormalize, router.scoring == "sigmoid", bias, *groups, scales)


def load_logits(load: Loader, spec: ExpertsSpec, hidden_size: int) -> Callable[[Tensor], Tensor]:
    """The router's product, from `[tokens, hidden]` to `[tokens, all experts]`."""
    router, count = spec.router, spec.num_experts
    if not router.float32:
        return ColumnLinear.replicated(load, router.name, hidden_size, count, router.bias)
    assert not router.bias
    module = load.float32.unrounded / router.name

    def read() -> list[Tensor]:
        # A weight that loses nothing in the model's type can go through the 16-bit tensor cores.
        weight = dense(module.matrix(count, hidden_size, range(count)))
        narrow = weight.to(load.weights.dtype)
        return [narrow if weight.is_cuda and narrow.float().equal(weight) else weight]

    (weight,) = module.stored("weight", read)
    if weight.dtype == torch.float32:
        return lambda x: F.linear(x.float(), weight)
    return lambda x: torch.mm(x, weight.T, out_dtype=torch.float32)
