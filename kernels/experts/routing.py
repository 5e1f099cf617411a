"""Routing: from a router's logits to each token's experts, and its share of each."""

from typing import NamedTuple

import torch
from torch import Tensor


class Router(NamedTuple):
    """How experts are chosen and weighted. Its tensors are `[all experts]` float32."""

    top_k: int
    renormalize: bool  # True if a token's shares are scaled to add up to one
    sigmoid: bool = False  # each logit's sigmoid is its score, in place of the softmax of all
    selection_bias: Tensor | None = None  # added to the scores that choose, but not to the shares
    # The experts lie in `groups` equal runs, and a token chooses from its `top_groups` best.
    groups: int = 1
    top_groups: int = 1
    group_top_k: int = 1  # a group's score is the sum of its best 1 or 2
    scales: Tensor | None = None  # of the shares, after renormalising


class Choices(NamedTuple):
    """The outcome of routing. It stands in for the logits of tokens that another rank routed."""

    experts: Tensor  # [tokens, top_k] int32; -1 is no expert
    shares: Tensor  # [tokens, top_k] float32
    num_experts: int

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the logits that these choices stand in for."""
        return len(self.experts), self.num_experts


def choose_experts(logits: Tensor, router: Router) -> Choices:
    chosen, shares = route(logits, router)
    return Choices(chosen.int(), shares, logits.shape[1])


def route(logits: Tensor | Choices, router: Router) -> tuple[Tensor, Tensor]:
    """Each token's experts and their shares, both `[tokens, top_k]`."""
    if isinstance(logits, Choices):
        return logits.experts.long(), logits.shares
    logits = logits.float()
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(dim=-1)
    if router.selection_bias is not None:
        ranked = scores + router.selection_bias
    else:  # logits have the order of their scores, without the ties of rounding
        ranked = scores if router.group_top_k > 1 else logits
    if router.top_groups < router.groups:
        grouped = ranked.reshape(len(ranked), router.groups, ranked.shape[1] // router.groups)
        best = grouped.topk(router.group_top_k).values.sum(dim=-1).topk(router.top_groups).indices
        is_out = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
        ranked = grouped.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    chosen = ranked.topk(router.top_k).indices
    shares = scores.gather(1, chosen)
    if router.renormalize:
        shares /= shares.sum(dim=-1, keepdim=True) + 1e-20
    return chosen, shares if router.scales is None else shares * router.scales[chosen]
