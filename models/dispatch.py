"""Carries tokens to the ranks that hold their experts, and the experts' outputs back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from baton.kernels.experts.routing import Choices


class Dispatched(NamedTuple):
    """The tokens that one rank has received. Its tensors need not be contiguous."""

    x: Tensor  # [received, hidden]
    choices: Choices  # those of other ranks' experts are to be ignored
    # From the received tokens' weighted outputs to the sums for the tokens that this rank sent.
    combine: Callable[[Tensor], Tensor]


class Dispatcher(ABC):
    """Carries tokens to the ranks that hold their experts, and the outputs back.

    Rank `r` of `n` holds the experts `split_evenly(range(count), n, r)`. All ranks must make the
    same calls in the same order, and `combine` before they dispatch again. The two methods match
    DeepEP's normal and low-latency modes.
    """

    @property
    @abstractmethod
    def supports_graphs(self) -> bool:
        """True if `dispatch_fixed` works inside a CUDA graph."""

    @abstractmethod
    def dispatch(self, x: Tensor, choices: Choices) -> Dispatched:
        """Sends tokens to their experts' ranks. It may wait for the device.

        Ranks may have different numbers of tokens, or none.
        """

    @abstractmethod
    def dispatch_fixed(self, x: Tensor, choices: Choices) -> Dispatched:
        """Like `dispatch` if ranks have equally many tokens. Its fixed shapes suit a CUDA graph."""


class AllToAll(Dispatcher):
    """A dispatcher on torch's collectives: NCCL's on cards, and Gloo's on CPUs or a shared card."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._ranks = group, group.size()

    @property
    def supports_graphs(self) -> bool:
        return dist.get_backend(self._group) == "nccl"

    def dispatch(self, x: Tensor, choices: Choices) -> Dispatched:
        """Sends each token once to every rank that holds any of its experts."""
        holders = ((choices.experts + 1) * self._ranks - 1) // choices.num_experts  # -1 for none
        ranks = torch.arange(self._ranks, device=x.device)
        goes = (holders == ranks[:, None, None]).any(dim=-1)  # [ranks, tokens]
        counts, each = goes.sum(dim=1), [1] * self._ranks
        sent, received = torch.stack((counts, self._all_to_all(counts, each, each))).tolist()
        tokens = goes.nonzero()[:, 1]

        def combine(outputs: Tensor) -> Tensor:
            returned = self._all_to_all(outputs, received, sent)
            total = torch.zeros_like(x, dtype=torch.float32)
            # Rank by rank, because a GPU adds repeated indices in no set order.
            for own, terms in zip(tokens.split(sent), returned.split(sent), strict=True):  # type: ignore[no-untyped-call]
                total.index_add_(0, own, terms.float())
            return total.to(x.dtype)

        rows = self._all_to_all(_pack(x, choices)[tokens], sent, received)
        return Dispatched(*_unpack(rows, x.dtype, choices), combine)

    def dispatch_fixed(self, x: Tensor, choices: Choices) -> Dispatched:
        """Sends all tokens to every rank, since all of them may choose the same one."""
        each = [len(x)] * self._ranks
        rows = self._all_to_all(_pack(x, choices).repeat(self._ranks, 1), each, each)

        def combine(outputs: Tensor) -> Tensor:
            return self._all_to_all(outputs, each, each).view(self._ranks, *x.shape).sum(dim=0)

        return Dispatched(*_unpack(rows, x.dtype, choices), combine)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows, received, sent, self._group)
        return arrived


def _pack(x: Tensor, choices: Choices) -> Tensor:
    """One row of int32 words for each token, so that one collective carries all three."""
    return torch.cat([each.view(torch.int32) for each in (choices.experts, choices.shares, x)], 1)


def _unpack(rows: Tensor, dtype: torch.dtype, like: Choices) -> tuple[Tensor, Choices]:
    top_k = like.experts.shape[1]
    experts, shares, x = rows.tensor_split((top_k, 2 * top_k), dim=1)
    return x.view(dtype), Choices(experts, shares.view(torch.float32), like.num_experts)
