"""The router of a mixture of experts: its product, and the rule that chooses experts from it."""

import torch
from torch import Tensor

from baton.kernels.experts.routing import Router
from baton.kernels.linear.quantized import dense
from baton.models.layers.linear import ColumnLinear
from baton.models.layers.loader import Loader
from baton.models.lora.slots import Target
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


class Float32Linear:
    """Like `ColumnLinear.whole`, with no bias, and with outputs that are not rounded."""

    def __init__(self, load: Loader, name: str, inputs: int, outputs: int) -> None:
        module = load.float32.unrounded / name

        def read() -> list[Tensor]:
            # A weight that loses nothing in the model's type can use the 16-bit tensor cores.
            weight = dense(module.matrix(outputs, inputs, range(outputs)))
            narrow = weight.to(load.weights.dtype)
            return [narrow if weight.is_cuda and narrow.float().equal(weight) else weight]

        (self._weight,) = module.stored("weight", read)
        self._kernels = load.kernels
        if load.adapters:
            target = Target(load.prefix + name, range(outputs), 1, 1)
            self._lora = load.adapters.add(range(inputs), [target], None)

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        y = self._kernels.float32_linear(x, self._weight)
        if adapters is None:
            return y
        return y.add_(
            self._kernels.add_adapters(x.new_zeros(y.shape), x, self._lora, adapters, False)
        )


def load_logits(load: Loader, spec: ExpertsSpec, hidden_size: int) -> ColumnLinear | Float32Linear:
    """The router's product, from `[tokens, hidden]` to `[tokens, all experts]`."""
    router, count = spec.router, spec.num_experts
    if not router.float32:
        return ColumnLinear.whole(load, router.name, hidden_size, count, router.bias)
    assert not router.bias
    return Float32Linear(load, router.name, hidden_size, count)
