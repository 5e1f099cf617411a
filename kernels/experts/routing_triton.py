"""The Triton twin of `routing`. The host never learns the routing, so a CUDA graph can hold it.

A pair is a token with one of its choices, numbered `token * top_k + choice`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.experts.routing import Choices, Router
from baton.kernels.overlap_triton import await_previous, overlap, start_next

LISTED_AT_ONCE = tl.constexpr(2048)
_NEVER = tl.constexpr(-(2**31) + 1)  # the key of padding, and of an expert that is already chosen


class Routing(NamedTuple):
    choices: Tensor  # [pairs]: each pair's expert, counted from the first that is held
    shares: Tensor  # [pairs]
    lists: Tensor  # [held, tokens]: each expert's pairs
    counts: Tensor  # [held]: the length of each list


@triton.jit
def _keys(values: tl.tensor) -> tl.tensor:
    """Integers in the order of `values`, above `_NEVER + 1`. Unlike floats, they rank NaNs too."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _NEVER + 2)


@triton.jit
def _is_in_top_groups(
    ranked: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_TOP_K: tl.constexpr
) -> tl.tensor:
    """True for each expert that is in one of the `TOP_GROUPS` best groups.

    `ranked` is `[groups, experts of a group]`, padded with minus infinity.
    """
    score, group = tl.max(ranked, 1), tl.arange(0, ranked.shape[0])
    if GROUP_TOP_K == 2:
        is_best = tl.arange(0, ranked.shape[1])[None, :] == tl.argmax(_keys(ranked), 1)[:, None]
        score += tl.max(tl.where(is_best, -float("inf"), ranked), 1)
    key = tl.where(group < GROUPS, _keys(score), _NEVER)
    wins_tie = (key[None, :] == key[:, None]) & (group[None, :] < group[:, None])
    better = tl.sum(((key[None, :] > key[:, None]) | wins_tie).to(tl.int32), 1)
    return tl.broadcast_to((better < TOP_GROUPS)[:, None], ranked.shape)


@triton.jit
def _route(
    logits: tl.tensor,
    selection_bias: tl.tensor,
    scales: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    FIRST: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_TOP_K: tl.constexpr,
    GROUPS_TILE: tl.constexpr,
    MEMBERS_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, lane = tl.program_id(0), tl.arange(0, GROUPS_TILE * MEMBERS_TILE)
    expert = lane // MEMBERS_TILE * (EXPERTS // GROUPS) + lane % MEMBERS_TILE
    exists = (lane % MEMBERS_TILE < EXPERTS // GROUPS) & (expert < EXPERTS)
    start_next(OVERLAP)
    await_previous(OVERLAP)
    logit = tl.load(logits + token * EXPERTS + expert, exists, -float("inf")).to(tl.float32)
    if SIGMOID:
        score = tl.sigmoid(logit)
    else:
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    if selection_bias is not None:
        ranked = score + tl.load(selection_bias + expert, exists, 0.0)
    else:
        ranked = score if GROUP_TOP_K > 1 else logit
    # Even a row of NaNs must choose different experts, or an expert's list could overflow.
    left = _keys(ranked)
    if TOP_GROUPS < GROUPS:
        grouped = tl.where(exists, ranked, -float("inf")).reshape(GROUPS_TILE, MEMBERS_TILE)
        is_in = _is_in_top_groups(grouped, GROUPS, TOP_GROUPS, GROUP_TOP_K)
        left = tl.where(is_in.reshape(GROUPS_TILE * MEMBERS_TILE), left, _NEVER + 1)
    left = tl.where(exists, left, _NEVER)
    place = tl.full(lane.shape, -1, tl.int32)
    for choice in range(TOP_K):
        is_best = lane == tl.argmax(left, 0)
        place, left = tl.where(is_best, choice, place), tl.where(is_best, _NEVER, left)
    if RENORMALIZE:
        score /= tl.sum(tl.where(place >= 0, score, 0.0)) + 1e-20
    if scales is not None:
        score *= tl.load(scales + expert, exists, 0.0)
    tl.store(choices + token * TOP_K + place, expert - FIRST, place >= 0)
    tl.store(shares + token * TOP_K + place, score, place >= 0)


@triton.jit(do_not_specialize=["pairs", "tokens"])
def _list_pairs(
    choices: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    tokens: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    expert, count = tl.program_id(0), 0
    start_next(OVERLAP)
    await_previous(OVERLAP)
    for base in range(0, pairs, LISTED_AT_ONCE):
        pair = base + tl.arange(0, LISTED_AT_ONCE)
        is_mine = tl.load(choices + pair, pair < pairs, -1) == expert
        ones = is_mine.to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(ones, 0) - 1, pair, is_mine)
        count += tl.sum(ones)
    tl.store(counts + expert, count)


def choose_experts(logits: Tensor, router: Router) -> Choices:
    choices, shares = (each.view(-1, router.top_k) for each in _choose(logits, router, 0))
    return Choices(choices, shares, logits.shape[1])


def route(logits: Tensor | Choices, router: Router, first: int, held: int) -> Routing:
    """Routes every token, and lists the pairs of the `held` experts from `first` on."""
    if isinstance(logits, Choices):
        choices, shares = logits.experts.flatten() - first, logits.shares.flatten()
    else:
        choices, shares = _choose(logits, router, first)
    tokens = logits.shape[0]
    lists, counts = choices.new_empty(held, tokens), choices.new_empty(held)
    _list_pairs[(held,)](choices, lists, counts, len(choices), tokens, **overlap(choices))
    return Routing(choices, shares, lists, counts)


def _choose(logits: Tensor, router: Router, first: int) -> tuple[Tensor, Tensor]:
    """Each pair's expert, counted from `first`, and its share."""
    tokens, every = logits.shape
    choices = logits.new_empty(tokens * router.top_k, dtype=torch.int32)
    shares = torch.empty_like(choices, dtype=torch.float32)
    _route[(tokens,)](
        *(logits, router.selection_bias, router.scales, choices, shares, every, first),
        *(router.top_k, router.renormalize, router.sigmoid),
        *(router.groups, router.top_groups, router.group_top_k),
        *(triton.next_power_of_2(router.groups), triton.next_power_of_2(every // router.groups)),
        num_warps=1,
        **overlap(logits),
    )
    return choices, shares
