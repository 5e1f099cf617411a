"""The Triton twin of `moe`. The host never learns the routing, so a CUDA graph can hold it.

A pair is a token with one of its choices, numbered `token * chosen + choice`. Each expert lists its
pairs, and a product runs over tiles of those lists, gathering its rows as it reads them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.elementwise.activation_triton import gate_halves
from baton.kernels.experts.moe import Experts
from baton.kernels.linear.packed import Packed, Weight
from baton.kernels.linear.unpack_triton import BLOCK, multiply_tiles
from baton.kernels.linear.w8a8 import W8A8
from baton.kernels.linear.w8a8_triton import GROUP, empty_total, quantize_input
from baton.kernels.overlap_triton import (
    await_previous,
    has_little_shared_memory,
    is_hopper,
    overlap,
    start_next,
)

# Programs go down this many tiles before they move across, so that L2 holds what they share.
BAND = tl.constexpr(8)
LISTED_AT_ONCE = tl.constexpr(2048)
_ADDED_AT_ONCE = tl.constexpr(1024)


class Tile(NamedTuple):
    pairs: int
    outputs: int  # rows of the weight
    input_bytes: int
    stages: int
    warps: int


def choose_tile(weight: Weight, pairs_an_expert: float, gated: bool, device: torch.device) -> Tile:
    """The tile that was fastest on Hopper. Other cards get one that fits their shared memory."""
    if has_little_shared_memory(device):
        return Tile(16, 64, 128, 1, 4)
    if isinstance(weight, Packed):
        if pairs_an_expert <= 12:
            return Tile(16, 64, 256, 4, 4)
        if not is_hopper(device):
            return Tile(32, 64, 256, 3, 4)
        return Tile(64 if pairs_an_expert <= 96 else 128, 128, 256, 3, 8)
    # A block-scaled product takes one group of inputs a turn, and needs a second accumulator.
    block_scaled = isinstance(weight, W8A8) and weight.is_block_scaled
    if pairs_an_expert <= 12:
        if gated:
            return Tile(16, 64, 128, 6, 4)
        is_sparse = pairs_an_expert < 0.5 and not block_scaled
        return Tile(16, 64, 256, 4, 4) if is_sparse else Tile(16, 128, 128, 4, 4)
    if block_scaled:
        return Tile(64, 128, 128, 4, 4)
    if pairs_an_expert <= 48:
        return Tile(64, 128, 128, 3, 4)
    if is_hopper(device) and isinstance(weight, Tensor):
        return Tile(128, 256, 128, 4, 8)
    return Tile(128, 128, 128, 3, 8)


@triton.jit
def _route(
    logits: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    FIRST: tl.constexpr,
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
    tl.store(choices + token * CHOSEN + place, expert - FIRST, place >= 0)
    tl.store(shares + token * CHOSEN + place, share / total, place >= 0)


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


@triton.jit(do_not_specialize=["tokens"])
def _multiply_pairs(
    x: tl.tensor,
    x_scales: tl.tensor,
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
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Multiplies pairs by their experts: `[.., DEPTH]` to `[pairs, WIDTH]`, weighted or gated.

    `SLAB` inputs share a scale. `KIND` is that of a `Packed` weight, and empty for any other.
    """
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
    if KIND == "":
        block_scaled: tl.constexpr = scales is not None and SLAB < DEPTH
        flipped: tl.constexpr = PAIRS < 64  # Hopper's fast product wants 64 lines on its left
        if scales is not None:
            scales += first_row * (DEPTH // SLAB) + row
        weight += (first_row + row)[:, None] * DEPTH + column
        x = x[:, None] + column
        shape: tl.constexpr = (OUTPUTS, PAIRS) if flipped else (PAIRS, OUTPUTS)
        total = empty_total(shape[0], shape[1], x.dtype.element_ty, block_scaled)
        for base in tl.range(0, DEPTH, INPUTS, num_stages=STAGES if block_scaled else None):
            inside = column < (DEPTH - base if DEPTH % INPUTS else INPUTS)
            values = tl.load(x + base, live[:, None] & inside, 0.0)
            weights = tl.load(weight + base, inside, 0.0)
            left, right = (weights, values.T) if flipped else (values, weights.T)
            if block_scaled:
                scale = tl.load(scales + base // GROUP * height)
                total += tl.dot(left, right) * (scale[:, None] if flipped else scale[None, :])
            else:
                total = tl.dot(left, right, total, "ieee", out_dtype=total.dtype)
        total = (total.T if flipped else total).to(tl.float32)
        if scales is not None:
            total *= tl.load(x_scales + pair // PAIRS_A_ROW)[:, None]
            if not block_scaled:
                total *= tl.load(scales)[None, :]
    else:
        weight += first_row * (DEPTH // (8 if KIND == "int4" else 4))
        scales += first_row * (DEPTH // SLAB)
        total = multiply_tiles(x, live, weight, scales, row, height, 0, DEPTH // BLOCK, SLAB, KIND)
    result = gate_halves(total) if shares is None else total * tl.load(shares + pair)[:, None]
    output = first_output + tl.arange(0, columns)[None, :]
    tl.store(out + pair[:, None] * WIDTH + output, result, live[:, None] & (output < WIDTH))


@triton.jit
def _add_choices(
    outputs: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    CHOSEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _ADDED_AT_ONCE + tl.arange(0, _ADDED_AT_ONCE)
    start_next(OVERLAP)
    await_previous(OVERLAP)
    total = tl.zeros([_ADDED_AT_ONCE], tl.float32)
    for choice in tl.static_range(CHOSEN):
        total += tl.load(outputs + (token * CHOSEN + choice) * HIDDEN + column, column < HIDDEN)
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)


class Routing(NamedTuple):
    choices: Tensor  # [pairs]: each pair's expert, counted from the first that is held
    shares: Tensor  # [pairs]
    lists: Tensor  # [held, tokens]: each expert's pairs
    counts: Tensor  # [held]: the length of each list


def route(logits: Tensor, experts: Experts) -> Routing:
    (tokens, every), held, chosen = logits.shape, experts.down.shape[0], experts.chosen
    choices, options = logits.new_empty(tokens * chosen, dtype=torch.int32), overlap(logits)
    lists, counts = choices.new_empty(held, tokens), choices.new_empty(held)
    shares = torch.empty_like(choices, dtype=torch.float32)
    form = (every, triton.next_power_of_2(every), experts.first, chosen, experts.normalized)
    _route[(tokens,)](logits, choices, shares, *form, num_warps=1, **options)
    _list_pairs[(held,)](choices, lists, counts, len(choices), tokens, **options)
    return Routing(choices, shares, lists, counts)


def multiply_pairs(
    x: Tensor, weight: Weight, routing: Routing, gated: bool, out: Tensor, tile: Tile
) -> None:
    """Fills `out` for the pairs whose expert is here. `x` has a row for each token, or pair."""
    (held, tokens), pairs = routing.lists.shape, len(out)
    stored: tuple[Tensor | None, Tensor, Tensor | None]
    if isinstance(weight, Tensor):
        stored, form = (None, weight, None), (0, "")
    elif isinstance(weight, W8A8):
        x, scales, _ = quantize_input(x, weight.codes.dtype)
        stored = (scales, weight.codes, weight.scales)
        form = (weight.shape[2] // weight.scales.shape[1], "")
    else:
        x = _in_order(x, weight, routing.choices)
        stored, form = (None, weight.words, weight.scales), (weight.slab, weight.kind)
    bands = triton.cdiv(min(pairs, pairs // tile.pairs + held), BAND.value)
    _multiply_pairs[(bands * BAND.value * triton.cdiv(weight.shape[1], tile.outputs),)](
        *(x, *stored, None if gated else routing.shares, out, routing.lists, routing.counts),
        *(tokens, held, triton.next_power_of_2(held), pairs // len(x), out.shape[1], x.shape[1]),
        *(tile.pairs, tile.outputs, tile.input_bytes // x.element_size(), *form, tile.stages),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **overlap(x),
    )


def mix_experts(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    (tokens, every), (held, hidden, inner) = logits.shape, experts.down.shape
    pairs, routing, out = tokens * experts.chosen, route(logits, experts), torch.empty_like(x)
    middle = x.new_empty(pairs, inner)
    # The pairs of another rank's experts stay unwritten.
    outputs = x.new_zeros(pairs, hidden) if held < every else x.new_empty(pairs, hidden)
    for source, weight, target in (x, experts.gate_up, middle), (middle, experts.down, outputs):
        tile = choose_tile(weight, pairs / every, target is middle, x.device)
        multiply_pairs(source, weight, routing, target is middle, target, tile)
    _add_choices[(tokens, triton.cdiv(hidden, _ADDED_AT_ONCE.value))](
        outputs, out, hidden, experts.chosen, **overlap(x)
    )
    return out


def _in_order(x: Tensor, weight: Packed, choices: Tensor) -> Tensor:
    """Gathers each pair's inputs in the order of its expert's columns, if those are permuted."""
    if weight.order is None:
        return x
    orders = weight.order[choices.clamp(0, len(weight.order) - 1)]
    return x.gather(1, orders.view(len(x), -1).long()).view_as(orders)
