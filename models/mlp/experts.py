"""A mixture of experts."""

from torch import Tensor

from baton.kernels.linear.w8a8 import Input
from baton.models.layers.linear import ColumnLinear, Projection, RowLinear
from baton.models.layers.loader import Loader
from baton.models.mlp.base import Mlp
from baton.models.mlp.dense import DenseMlp
from baton.models.mlp.expert_weights import load_experts
from baton.models.mlp.router import load_logits, load_router
from baton.models.traits import ExpertsSpec


class ExpertsMlp(Mlp):
    """A mixture-of-experts layer.

    Every rank routes every token, and holds either a slice of each expert or some whole ones.
    """

    def __init__(self, load: Loader, spec: ExpertsSpec, hidden_size: int) -> None:
        width, router = spec.width(hidden_size), load_router(load, spec)
        self._experts = load_experts(load / spec.experts, spec, width, router)
        self._logits = load_logits(load, spec, hidden_size)
        self._kernels, self._shard, self._exchange = load.products, load.shard, load.exchange
        self._chosen = load.chosen_experts
        self._latent: tuple[ColumnLinear, RowLinear] | None = None
        if latent := spec.latent:
            whole = Projection(latent.down, width, range(width))
            self._latent = (
                ColumnLinear(load, hidden_size, whole, bias=latent.bias),
                # Each rank applies all of it to its own term, so the layer has one all-reduce.
                RowLinear(load / latent.up, width, range(width), hidden_size, latent.bias),
            )
        shared = spec.shared
        self._shared = DenseMlp(load / shared.name, shared, hidden_size) if shared else None
        self._shared_gate: ColumnLinear | None = None
        if spec.shared_gate:
            self._shared_gate = ColumnLinear.whole(load, spec.shared_gate, hidden_size, 1)

    def __call__(self, x: Input, adapters: Tensor | None) -> Tensor:
        assert isinstance(x, Tensor)  # it has no `input_type`: the router reads it unrounded
        return self._shard.all_reduce(self.partial(x, x, adapters))

    def partial(self, x: Tensor, router_input: Tensor, adapters: Tensor | None) -> Tensor:
        """This rank's term of the output."""
        logits = self._logits(router_input, adapters)
        if self._chosen is not None:
            self._chosen.append(self._kernels.choose_experts(logits, self._experts.router).experts)
        if self._latent:
            down, up = self._latent
            y = up.partial(self._mix(down(x, adapters), logits, adapters), adapters)
        else:
            y = self._mix(x, logits, adapters)
        if self._shared is None:
            return y
        shared = self._shared.partial(x, adapters)
        if self._shared_gate is None:
            return y.add_(shared)
        return self._kernels.add_gated(y, shared, self._shared_gate(x, adapters))

    def _mix(self, x: Tensor, logits: Tensor, adapters: Tensor | None) -> Tensor:
        if self._exchange:
            return self._exchange.mix(self._kernels, x, logits, self._experts)
        return self._kernels.mix_experts(x, logits, self._experts, adapters)
