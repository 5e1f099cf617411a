"""The Triton twin of `experts`. The host never learns the routing, so a CUDA graph can hold it.

A pair is a token with one of its choices, numbered `token * chosen + choice`. Each expert lists its
pairs, and a product runs over tiles of those lists, gathering its rows as it reads them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.activation_triton import gate_halves
from baton.kernels.experts import Experts
from baton.kernels.overlap_triton import await_previous, is_hopper, overlap, start_next
from baton.kernels.packed import Packed
from baton.kernels.unpack_triton import BLOCK, multiply_tiles

# Programs go down this many tiles before they move across, so that L2 holds what they share.
BAND = tl.constexpr(8)
LISTED_AT_ONCE = tl.constexpr(2048)


class Tile(NamedTuple):
    pairs: int
    outputs: int  # rows of the weight
    input_bytes: int
    stages: int
    warps: int


def _tile(pairs_an_expert: float) -> Tile:
    if pairs_an_expert <= 12:
        return Tile(16, 64, 256, 4, 4)
    return Tile(64, 128, 128, 4, 4) if pairs_an_expert <= 96 else Tile(128, 256, 128, 3, 8)


def _packed_tile(pairs_an_expert: float, hopper: bool) -> Tile:
    if pairs_an_expert <= 12:
        return Tile(16, 64, 256, 4, 4)
    if not hopper:  # others lack the shared memory for more
        return Tile(32, 64, 256, 3, 4)
    return Tile(64 if pairs_an_expert <= 96 else 128, 128, 256, 3, 8)


@triton.jit
def _route(
    logits: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALIZED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0), tl.arange(0, TILE)
    start_next(OVERLAP)
    await_previous(OVERLAP)
    logit = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, -float("inf"))
    share = tl.exp(logit.to(tl.float32) - tl.max(logit.to(tl.float32)))
    # Even a row of NaNs must choose different experts, or an expert's list could overflow. So the
    # shares are ranked by their bits, which keeps their order and leaves nothing unordered.
    left = tl.where(expert < EXPERTS, share.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    place = tl.full([TILE], -1, tl.int32)
    for choice in range(CHOSEN):
        is_best = expert == tl.argmax(left, 0)
        place, left = tl.where(is_best, choice, place), tl.where(is_best, -1, left)
    total = tl.sum(tl.where(place >= 0, share, 0.0) if NORMALIZED else share)
    tl.store(choices + token * CHOSEN + place, expert, place >= 0)
    tl.store(shares + token * CHOSEN + place, share / total, place >= 0)


@triton.jit(do_not_specialize=["pairs", "tokens"])
def _list_pairs(
    choices: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    tokens: tl.tensor,
    FIRST: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    expert, count = tl.program_id(0), 0
    start_next(OVERLAP)
    await_previous(OVERLAP)
    for base in range(0, pairs, LISTED_AT_ONCE):
        pair = base + tl.arange(0, LISTED_AT_ONCE)
        is_mine = tl.load(choices + pair, pair < pairs, -1) == FIRST + expert
        ones = is_mine.to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(ones, 0) - 1, pair, is_mine)
        count += tl.sum(ones)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens"])
def _multiply_pairs(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    HELD: tl.constexpr,
    HELD_TILE: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PAIRS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SLAB: tl.constexpr,
    KIND: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`[pairs, WIDTH]` from rows of `DEPTH`: times `shares`, or else gated."""
    halves: tl.constexpr = 2 if shares is None else 1
    columns: tl.constexpr = OUTPUTS // halves
    across: tl.constexpr = (WIDTH + columns - 1) // columns
    tile = tl.program_id(0) // (BAND * across) * BAND + tl.program_id(0) % BAND
    first_output = tl.program_id(0) // BAND % across * columns
    start_next(OVERLAP)
    await_previous(OVERLAP)

    each = tl.arange(0, HELD_TILE)
    tiles = tl.cdiv(tl.load(counts + each, each < HELD, 0), PAIRS)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= HELD:
        return
    entry = (tile - tl.sum(tl.where(is_before, tiles, 0))) * PAIRS + tl.arange(0, PAIRS)
    live = entry < tl.load(counts + expert)
    pair = tl.load(lists + expert * tokens + entry, live, 0).to(tl.int64)

    line, column = tl.arange(0, OUTPUTS), tl.arange(0, INPUTS)[None, :]
    row = tl.minimum(first_output + line % columns, WIDTH - 1) + line // columns * WIDTH
    height, first_row = halves * WIDTH, expert.to(tl.int64) * (halves * WIDTH)
    x += pair // PAIRS_A_ROW * DEPTH
    if scales is None:
        weight += (first_row + row)[:, None] * DEPTH + column
        x = x[:, None] + column
        total = tl.zeros([PAIRS, OUTPUTS], tl.float32)
        for base in range(0, DEPTH, INPUTS):
            inside = column < (DEPTH - base if DEPTH % INPUTS else INPUTS)
            values = tl.load(x + base, live[:, None] & inside, 0.0)
            weights = tl.load(weight + base, inside, 0.0)
            total = tl.dot(values, weights.T, total, input_precision="ieee")
    else:
        weight += first_row * (DEPTH // (8 if KIND == "int4" else 4))
        scales += first_row * (DEPTH // SLAB)
        total = multiply_tiles(x, live, weight, scales, row, height, 0, DEPTH // BLOCK, SLAB, KIND)
    result = gate_halves(total) if shares is None else total * tl.load(shares + pair)[:, None]
    output = first_output + tl.arange(0, columns)[None, :]
    tl.store(out + pair[:, None] * WIDTH + output, result, live[:, None] & (output < WIDTH))


def mix_experts(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    (tokens, every), (held, hidden, inner) = logits.shape, experts.down.shape
    chosen, pairs, options = experts.chosen, tokens * experts.chosen, overlap(x)
    choices = x.new_empty(pairs, dtype=torch.int32)
    lists, counts = choices.new_empty(held, tokens), choices.new_empty(held)
    shares, middle = x.new_empty(pairs, dtype=torch.float32), x.new_empty(pairs, inner)
    # The pairs of another rank's experts stay unwritten.
    out = x.new_zeros(pairs, hidden) if held < every else x.new_empty(pairs, hidden)
    routing = (every, triton.next_power_of_2(every), chosen, experts.normalized)
    _route[(tokens,)](logits, choices, shares, *routing, num_warps=1, **options)
    _list_pairs[(held,)](choices, lists, counts, pairs, tokens, experts.first, **options)

    steps = ((x, experts.gate_up, None, middle), (middle, experts.down, shares, out))
    for source, weight, factors, target in steps:
        stored: tuple[Tensor, Tensor | None]
        if isinstance(weight, Tensor):
            tile, stored, form = _tile(pairs / every), (weight, None), (0, "")
        else:
            tile = _packed_tile(pairs / every, is_hopper(x.device))
            stored, form = (weight.words, weight.scales), (weight.slab, weight.kind)
            source = _in_order(source, weight, choices, experts.first)
        bands = triton.cdiv(min(pairs, pairs // tile.pairs + held), BAND.value)
        programs = bands * BAND.value * triton.cdiv(weight.shape[1], tile.outputs)
        _multiply_pairs[(programs,)](
            *(source, *stored, factors, target, lists, counts, tokens, held),
            *(triton.next_power_of_2(held), pairs // len(source), target.shape[1], source.shape[1]),
            *(tile.pairs, tile.outputs, tile.input_bytes // x.element_size(), *form),
            num_warps=tile.warps,
            num_stages=tile.stages,
            **options,
        )
    return out.view(tokens, chosen, hidden).sum(dim=1)


def _in_order(x: Tensor, weight: Packed, choices: Tensor, first: int) -> Tensor:
    """If the experts' columns are reordered, a row for each pair, as its expert wants it."""
    if weight.order is None:
        return x
    orders = weight.order[(choices - first).clamp(0, len(weight.order) - 1)]
    return x.gather(1, orders.view(len(x), -1).long()).view_as(orders)
