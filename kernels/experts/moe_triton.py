"""The Triton twin of `moe`.

Each expert has a list of its pairs (`routing_triton`). A product runs over tiles of those lists,
and gathers its rows as it reads them.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.elementwise.activation_triton import apply_function
from baton.kernels.experts.lora_triton import tile_pairs
from baton.kernels.experts.moe import SWIGLU_ALPHA, Experts
from baton.kernels.experts.routing import Choices
from baton.kernels.experts.routing_triton import Routing, route
from baton.kernels.linear.lora_triton import add_adapters
from baton.kernels.linear.mxfp4 import Mxfp4
from baton.kernels.linear.mxfp4_triton import multiply_mxfp4
from baton.kernels.linear.packed import ExpertsWeight, Packed
from baton.kernels.linear.unpack_triton import BLOCK, block_words, multiply_tiles
from baton.kernels.linear.w8a8 import W8A8
from baton.kernels.linear.w8a8_triton import (
    GROUP,
    block_scales,
    empty_total,
    in_units,
    quantize_input,
)
from baton.kernels.overlap_triton import (
    await_previous,
    has_little_shared_memory,
    is_hopper,
    overlap,
    start_next,
)

# Programs go down this many tiles before they move across, so that L2 holds what they share.
BAND = tl.constexpr(8)
_SWIGLU_ALPHA = tl.constexpr(SWIGLU_ALPHA)
_ADDED_AT_ONCE = tl.constexpr(1024)


class Tile(NamedTuple):
    pairs: int
    outputs: int  # rows of the weight
    input_bytes: int
    stages: int
    warps: int


# By the most pairs that an expert has on average. Only Hopper has room for the last two.
MXFP4_TILES = [
    (0.5, Tile(16, 64, 512, 4, 4)),
    (12, Tile(16, 128, 256, 4, 4)),
    (24, Tile(32, 128, 256, 4, 4)),
    (384, Tile(64, 128, 256, 4, 8)),
    (math.inf, Tile(256, 128, 256, 3, 8)),
]


def choose_tile(
    weight: ExpertsWeight, pairs_an_expert: float, is_up: bool, device: torch.device
) -> Tile:
    """The tile that suits Hopper. Other cards get one that fits their shared memory."""
    if has_little_shared_memory(device):
        return Tile(16, 64, 256 if isinstance(weight, Mxfp4) else 128, 1, 4)
    if isinstance(weight, Mxfp4):
        load = pairs_an_expert if is_hopper(device) else min(pairs_an_expert, MXFP4_TILES[-3][0])
        return next(tile for most, tile in MXFP4_TILES if load <= most)
    if isinstance(weight, Packed):
        if pairs_an_expert <= 12:
            return Tile(16, 64, 256, 4, 4)
        if not is_hopper(device):
            return Tile(32, 64, 256, 3, 4)
        return Tile(64 if pairs_an_expert <= 96 else 128, 128, 256, 3, 8)
    # A block-scaled product takes one group of inputs a turn, and at most two runs of outputs.
    block_scaled = isinstance(weight, W8A8) and weight.is_block_scaled
    if pairs_an_expert <= 12:
        if is_up:
            return Tile(16, 64, 128, 6, 4)
        is_sparse = pairs_an_expert < 0.5 and not block_scaled
        return Tile(16, 64, 256, 4, 4) if is_sparse else Tile(16, 128, 128, 4, 4)
    if block_scaled:
        return Tile(64 if pairs_an_expert <= 96 else 128, 128, 128, 3, 4)
    if pairs_an_expert <= 48:
        return Tile(64, 128, 128, 3, 4)
    if is_hopper(device) and isinstance(weight, Tensor):
        return Tile(128, 256, 128, 4, 8)
    return Tile(128, 128, 128, 3, 8)


@triton.jit
def _activated(
    total: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Applies the experts' activation to a tile of outputs.

    If gated, runs of `RUN` gates and of their up projections take turns along `total`.
    """
    if GATED:
        runs = total.reshape(total.shape[0], total.shape[1] // (2 * RUN), 2, RUN)
        gate, up = runs.permute(0, 1, 3, 2).reshape(total.shape[0], total.shape[1] // 2, 2).split()
        if LIMIT > 0:
            gate = tl.minimum(gate, LIMIT)
            up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
            result = gate * tl.sigmoid(gate * _SWIGLU_ALPHA) * (up + 1)
        else:
            result = apply_function(gate, FUNCTION) * up
    else:
        result = apply_function(total, FUNCTION)
    return result


@triton.jit(do_not_specialize=["tokens"])
def _multiply_pairs(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    adapted: tl.tensor,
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
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Multiplies pairs by their experts: `[.., DEPTH]` to `[pairs, WIDTH]`.

    `SLAB` inputs share a scale. `KIND` is that of a `Packed` weight, "mxfp4", or else empty.
    Then come, each if given: `bias`, the LoRA terms `adapted`, the factor `shares`, and `FUNCTION`.
    """
    halves: tl.constexpr = 2 if GATED else 1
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
    # On the left of a product, lines eight apart are one thread's, so it gates them by itself.
    run: tl.constexpr = 8 if KIND == "mxfp4" else columns
    row = tl.minimum(first_output + line // (halves * run) * run + line % run, WIDTH - 1)
    row += line // run % halves * WIDTH
    height, first_row = halves * WIDTH, expert.to(tl.int64) * (halves * WIDTH)
    x += pair // PAIRS_A_ROW * DEPTH
    if KIND == "":
        block_scaled: tl.constexpr = scales is not None and SLAB < DEPTH
        flipped: tl.constexpr = PAIRS < 64  # Hopper's fast product wants 64 lines on its left
        in_place: tl.constexpr = block_scaled and not flipped
        if in_place:
            scales += first_row * (DEPTH // SLAB) + first_output
            apart: tl.constexpr = WIDTH if GATED else OUTPUTS // 2
            units, coming = (1.0, 1.0), block_scales(scales, apart)
        elif scales is not None:
            scales += first_row * (DEPTH // SLAB) + row
        weight += (first_row + row)[:, None] * DEPTH + column
        x = x[:, None] + column
        shape: tl.constexpr = (OUTPUTS, PAIRS) if flipped else (PAIRS, OUTPUTS)
        total = empty_total(shape[0], shape[1], x.dtype.element_ty)
        by_row: tl.constexpr = block_scaled and flipped
        for base in tl.range(0, DEPTH, INPUTS, num_stages=STAGES if by_row else None):
            if in_place:  # scales are loaded a turn early
                total, units = in_units(total, units, coming)
                scales += tl.where(base + INPUTS < DEPTH, height, 0)
                coming = block_scales(scales, apart)
            inside = column < (DEPTH - base if DEPTH % INPUTS else INPUTS)
            values = tl.load(x + base, live[:, None] & inside, 0.0)
            weights = tl.load(weight + base, inside, 0.0)
            left, right = (weights, values.T) if flipped else (values, weights.T)
            if by_row:
                total += tl.dot(left, right) * tl.load(scales + base // GROUP * height)[:, None]
            else:
                total = tl.dot(left, right, total, "ieee", out_dtype=total.dtype)
        if in_place:
            total, units = in_units(total, units, (1.0, 1.0))
        total = (total.T if flipped else total).to(tl.float32)
        if scales is not None:
            total *= tl.load(x_scales + pair // PAIRS_A_ROW)[:, None]
            if not block_scaled:
                total *= tl.load(scales)[None, :]
    elif KIND == "mxfp4":
        total = multiply_mxfp4(x, live, weight, scales, expert, row, halves * WIDTH, DEPTH, INPUTS)
        total *= tl.load(gains + first_row + row)[None, :]
    else:
        weight += first_row * (DEPTH // BLOCK * block_words(KIND))
        scales += first_row * (DEPTH // SLAB)
        total = multiply_tiles(x, live, weight, scales, row, height, 0, DEPTH // BLOCK, SLAB, KIND)
    if bias is not None:
        total += tl.load(bias + first_row + row)[None, :]
    if adapted is not None:
        total += tl.load(adapted + pair[:, None] * height + row[None, :], live[:, None], 0.0)
    if shares is not None:
        total *= tl.load(shares + pair)[:, None]
    result = total if FUNCTION == "" else _activated(total, FUNCTION, GATED, LIMIT, run)
    output = first_output + tl.arange(0, columns)[None, :]
    tl.store(out + pair[:, None] * WIDTH + output, result, live[:, None] & (output < WIDTH))


@triton.jit
def _add_choices(
    outputs: tl.tensor,
    shares: tl.tensor,
    choices: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    HELD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Adds up the outputs of one token's experts, each times its share if `shares` is given.

    With `choices`, it skips the pairs of another rank's experts, which were never written.
    """
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _ADDED_AT_ONCE + tl.arange(0, _ADDED_AT_ONCE)
    start_next(OVERLAP)
    await_previous(OVERLAP)
    total = tl.zeros([_ADDED_AT_ONCE], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair, wanted = token * TOP_K + choice, column < HIDDEN
        if choices is not None:
            expert = tl.load(choices + pair)
            wanted &= (expert >= 0) & (expert < HELD)
        output = tl.load(outputs + pair * HIDDEN + column, wanted, 0.0).to(tl.float32)
        total += output if shares is None else output * tl.load(shares + pair)
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)


def multiply_pairs(
    x: Tensor,
    experts: Experts,
    routing: Routing,
    is_up: bool,
    tile: Tile,
    adapted: Tensor | None = None,
) -> Tensor:
    """The up projection and activation of each token's pairs, or each pair's down projection."""
    (held, tokens), pairs = routing.lists.shape, len(routing.choices)
    if is_up:
        weight, width = experts.gate_up, experts.down.shape[2]
        terms = experts.gate_up_bias, adapted, routing.shares if experts.scales_inputs else None
        activation = experts.activation, experts.is_gated, experts.swiglu_limit
    else:
        weight, width = experts.down, experts.down.shape[1]
        terms, activation = (experts.down_bias, adapted, None), ("", False, 0)
    out = x.new_empty(pairs, width)
    stored: tuple[Tensor | None, Tensor, Tensor | None, Tensor | None]
    if isinstance(weight, Tensor):
        stored, form = (None, weight, None, None), (0, "")
    elif isinstance(weight, W8A8):
        x, scales, _ = quantize_input(x, weight.codes.dtype)
        stored = (scales, weight.codes, weight.scales, None)
        form = (weight.shape[2] // weight.scales.shape[1], "")
    elif isinstance(weight, Mxfp4):
        stored, form = (None, weight.words, weight.scales, weight.gains), (0, "mxfp4")
    else:
        assert isinstance(weight, Packed)
        x = _in_order(x, weight, routing.choices)
        stored, form = (None, weight.words, weight.scales, None), (weight.slab, weight.kind)
    bands = triton.cdiv(min(pairs, pairs // tile.pairs + held), BAND.value)
    _multiply_pairs[(bands * BAND.value * triton.cdiv(weight.shape[1], tile.outputs),)](
        *(x, *stored, *terms, out, routing.lists, routing.counts),
        *(tokens, held, triton.next_power_of_2(held), pairs // len(x), width, x.shape[1]),
        *(tile.pairs, tile.outputs, tile.input_bytes // x.element_size(), *form, tile.stages),
        *activation,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **overlap(x),
    )
    return out


def mix_experts(
    x: Tensor, logits: Tensor | Choices, experts: Experts, adapters: Tensor | None = None
) -> Tensor:
    (tokens, every), (held, hidden, _) = logits.shape, experts.down.shape
    routing, top_k = route(logits, experts.router, experts.first, held), experts.router.top_k
    pairs, out = tokens * top_k, torch.empty_like(x)
    up, down = (
        choose_tile(weight, pairs / every, is_up, x.device)
        for weight, is_up in ((experts.gate_up, True), (experts.down, False))
    )
    if adapters is None or experts.lora is None:
        inner = multiply_pairs(x, experts, routing, True, up)
        outputs = multiply_pairs(inner, experts, routing, False, down)
    else:
        tiles = tile_pairs(adapters, routing, len(experts.lora[0].a))
        rows, terms = (
            x.repeat(1, top_k).view(pairs, -1),
            x.new_zeros(pairs, experts.gate_up.shape[1]),
        )
        add_adapters(terms, rows, experts.lora[0], tiles, False)
        inner = multiply_pairs(x, experts, routing, True, up, terms)
        outputs = multiply_pairs(inner, experts, routing, False, down)
        add_adapters(outputs, inner, experts.lora[1], tiles, False)
    shares = None if experts.scales_inputs else routing.shares
    choices = routing.choices if held < every else None
    _add_choices[(tokens, triton.cdiv(hidden, _ADDED_AT_ONCE.value))](
        outputs, shares, choices, out, hidden, top_k, held, **overlap(x)
    )
    return out


def _in_order(x: Tensor, weight: Packed, choices: Tensor) -> Tensor:
    """Gathers each pair's inputs in the order of its expert's columns, if those are permuted."""
    if weight.order is None:
        return x
    orders = weight.order[choices.clamp(0, len(weight.order) - 1)]
    return weight.with_zero_column(x).gather(1, orders.view(len(x), -1).long()).view_as(orders)
