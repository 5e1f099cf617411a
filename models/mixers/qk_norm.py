"""Norms of attention's queries and keys."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.attention.rope import HeadNorm
from baton.models.layers.loader import Loader
from baton.models.layers.norm import read_gain
from baton.models.parallel import Heads
from baton.models.traits import AttentionSpec


class QKNorm:
    """An RMSNorm, in the form that the RoPE kernel applies."""

    def __init__(
        self,
        load: Loader,
        spec: AttentionSpec,
        own: Heads,
        scales: Sequence[float],
        order: list[int],
    ) -> None:
        """`scales` multiply the normed queries, keys and values. `order` is that within a head."""
        assert spec.qk_norm
        dim, self._shard, self._shares = spec.head_dim, load.shard, None
        planes = [("q_norm", spec.num_heads, own.query), ("k_norm", spec.num_kv_heads, own.kv)]
        gains = []
        for at, (name, count, held) in enumerate(planes if spec.kv_layer is None else planes[:1]):
            size = count * dim if spec.qk_norm_across_heads else dim
            gain = read_gain(load / name, spec.qk_norm, size).float().view(-1, dim) * scales[at]
            gains.append(gain[held.start : held.stop] if spec.qk_norm_across_heads else gain)
        if spec.value_norm and spec.kv_layer is None:
            gains.append(torch.full_like(gains[0], scales[2]))
        self._norm = HeadNorm(torch.cat(gains)[:, order].contiguous(), spec.qk_norm.eps)
        if spec.qk_norm_across_heads:
            self._shares = _shares(spec, own).to(load.weights.device)

    def __call__(self, qkv: Tensor) -> HeadNorm:
        """The norm for this rank's `qkv`. One across heads costs an all-reduce."""
        if self._shares is None:
            return self._norm
        heads = qkv.view(len(qkv), -1, self._norm.gains.shape[1])[:, : len(self._shares)]
        squares = torch.linalg.vector_norm(heads, dim=-1, dtype=torch.float32).square_()
        return self._norm._replace(mean_squares=self._shard.all_reduce(squares @ self._shares))


class QKLayerNorm:
    """A LayerNorm with no bias, and with weights of its own for each head."""

    def __init__(
        self,
        load: Loader,
        spec: AttentionSpec,
        own: Heads,
        scales: Sequence[float],
        order: list[int],
    ) -> None:
        assert spec.qk_norm
        queries = load.read("q_norm.weight", (spec.num_heads, spec.head_dim), own.query)
        keys = load.read("k_norm.weight", (spec.num_kv_heads, spec.head_dim), own.kv)
        self._gains = torch.cat((queries * scales[0], keys * scales[1]))[:, order].float()
        self._eps = spec.qk_norm.eps

    def __call__(self, qkv: Tensor) -> None:
        """Normalises in place, which leaves nothing for the RoPE kernel to apply."""
        count, dim = self._gains.shape
        heads = qkv.view(len(qkv), -1, dim)[:, :count]
        heads.copy_(F.layer_norm(heads.float(), (dim,), eps=self._eps) * self._gains)


def _shares(spec: AttentionSpec, own: Heads) -> Tensor:
    """`[own query and key heads, 2]`: each one's weight in the mean squares of queries and keys."""
    shares = torch.zeros(len(own.query) + len(own.kv), 2)
    shares[: len(own.query), 0] = 1 / (spec.num_heads * spec.head_dim)
    # Of the ranks that hold the same KV head, only the one with its first query counts it.
    if own.query.start == own.kv.start * (spec.num_heads // spec.num_kv_heads):
        shares[len(own.query) :, 1] = 1 / (spec.num_kv_heads * spec.head_dim)
    return shares
