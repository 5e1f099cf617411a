"""The expanded form of latent attention: make each head's keys and values, then attend to them."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.attention.paged_triton import LOG2_E, NO_SCORE, Launch
from baton.kernels.latent import plan
from baton.kernels.latent.absorbed_triton import multiply_rows
from baton.kernels.latent.attention import LatentWeights
from baton.kernels.latent.plan import LatentBatch
from baton.kernels.latent.store_triton import (
    Pages,
    load_rotated,
    load_rows,
    offsets_of,
    padded,
    slots_of,
    store_rows,
)
from baton.kernels.overlap_triton import await_previous, is_hopper, overlap, processors, start_next

CHUNK_WIDTH = tl.constexpr(plan.CHUNK_WIDTH)
TILE_WIDTH = tl.constexpr(plan.TILE_WIDTH)
# For 16-bit heads of up to 128 and of 256 on Hopper, and for everything else.
HOPPER, HOPPER_WIDE, OTHER = Launch(64, 8, 3), Launch(32, 8, 3), Launch(16, 8, 1)


@triton.jit(do_not_specialize=["positions", "chunks", "count", "keys_a_head"])
def _expand_latents(
    cache: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    positions: tl.tensor,
    chunks: tl.tensor,
    count: tl.tensor,
    up: tl.tensor,
    workspace: tl.tensor,
    keys_a_head: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    FIXED: tl.constexpr,
    ROTARY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes some columns of one head's keys and values. Lanes take turns at tiles of keys."""
    start_next(OVERLAP)
    column, head = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1).to(tl.int64)
    lane, lanes = tl.program_id(2), tl.num_programs(2)
    await_previous(OVERLAP)
    for chunk in range(count):
        entry = chunks + chunk * CHUNK_WIDTH
        row, last, first_key = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        context = tl.load(positions + last, last > 0, -1) + 1
        table = block_table + row.to(tl.int64) * table_stride
        for base in range((lane + chunk) % lanes * TILE, context, lanes * TILE):
            key = base + tl.arange(0, TILE)
            slot = slots_of(table, key, context, BLOCK_SIZE)
            result = multiply_rows(
                cache + offsets_of(slot, BLOCK_SIZE, BLOCK_STRIDE, SLOT_STRIDE), key < context,
                up + head * (WIDTH * FIXED), column, FIXED, WIDTH, 1, FIXED,
            )  # fmt: skip
            target = workspace + (head * keys_a_head + first_key + key) * WIDTH
            tl.store(target[:, None] + column, result, (key < context)[:, None] & (column < WIDTH))


@triton.jit
def _fold_expanded(
    state: tl.tuple,
    query: tl.tuple,
    position: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    expanded: tl.tensor,
    shared_keys: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Online softmax, in base 2, over positions `start` to `end`. Rotary keys are in the cache."""
    weighted, total, peak = state
    fixed, turned = query
    slot = slots_of(table, start + tl.arange(0, KEYS), end, BLOCK_SIZE)
    for base in range(start, end, KEYS):
        key = base + tl.arange(0, KEYS)
        live = key < end if MASKED else tl.full([KEYS], True, tl.int1)
        own = expanded + key * (KEY_DIM + VALUE_DIM)
        shared = shared_keys + offsets_of(slot, BLOCK_SIZE, BLOCK_STRIDE, SLOT_STRIDE)
        slot = slots_of(table, key + KEYS, end, BLOCK_SIZE)
        score = tl.dot(fixed, load_rows(own, live, KEY_DIM).T, input_precision="ieee")
        rotary = load_rows(shared, live, ROTARY).to(turned.dtype)
        score = tl.dot(turned, rotary.T, score, input_precision="ieee")
        if MASKED:
            score = tl.where(key[None, :] <= position[:, None], score, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1) * scale)
        weight, shrink = tl.exp2(score * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weight, 1)
        value = load_rows(own + KEY_DIM, live, VALUE_DIM)
        weighted = tl.dot(
            weight.to(value.dtype), value, weighted * shrink[:, None], input_precision="ieee"
        )
        peak = new_peak
    return weighted, total, peak


@triton.jit(do_not_specialize=["positions", "tiles", "keys_a_head"])
def _attend_expanded(
    queries: tl.tensor,
    query_stride: tl.tensor,
    rotations: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    workspace: tl.tensor,
    keys_a_head: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    scale: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    FIXED: tl.constexpr,
    ROTARY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Computes one tile for one head."""
    start_next(OVERLAP)
    tile, head = tiles + tl.program_id(0) * TILE_WIDTH, tl.program_id(1)
    row, first, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if count == 0:
        await_previous(OVERLAP)
        return

    line = tl.arange(0, HEIGHT)
    token, live = (first + line).to(tl.int64), line < count
    position = tl.load(positions + token, live, 0)
    # Every line sees the keys before the tile's first token, so they need no mask.
    diagonal = tl.load(positions + first) // KEYS * KEYS
    context = tl.load(positions + first + count - 1) + 1
    table = block_table + row.to(tl.int64) * table_stride
    first_key = head.to(tl.int64) * keys_a_head + tl.load(tile + 3)
    expanded = workspace + first_key * (KEY_DIM + VALUE_DIM)

    await_previous(OVERLAP)
    asked = queries + token * query_stride + head * (KEY_DIM + ROTARY)
    fixed = load_rows(asked, live, KEY_DIM)
    query = fixed, load_rotated(asked + KEY_DIM, live, rotations, position, ROTARY).to(fixed.dtype)
    zeros = tl.zeros([HEIGHT], tl.float32)
    state = tl.zeros([HEIGHT, padded(VALUE_DIM)], tl.float32), zeros, zeros + NO_SCORE
    state = _fold_expanded(
        state, query, position, 0, diagonal, expanded, cache + FIXED, table, scale,
        KEY_DIM, VALUE_DIM, ROTARY, BLOCK_SIZE, BLOCK_STRIDE, SLOT_STRIDE, KEYS, False,
    )  # fmt: skip
    weighted, total, _ = _fold_expanded(
        state, query, position, diagonal, context, expanded, cache + FIXED, table, scale,
        KEY_DIM, VALUE_DIM, ROTARY, BLOCK_SIZE, BLOCK_STRIDE, SLOT_STRIDE, KEYS, True,
    )  # fmt: skip
    target = out + token * out_stride + head * VALUE_DIM
    store_rows(target, weighted / total[:, None], live, VALUE_DIM)


def attend_expanded(
    queries: Tensor, cache: Tensor, weights: LatentWeights, batch: LatentBatch, out: Tensor
) -> None:
    """Fills `out`, `[tokens, heads, value_dim]`, for the batch's expanded spans."""
    (up, key_dim, rotations, scale, _), tiling = weights, batch.tiling
    width, launch = up.shape[1], OTHER
    if is_hopper(queries.device) and queries.element_size() == 2:
        launch = HOPPER if width <= 256 else HOPPER_WIDE
    # It always has its full size, so that a worker's trial step measures it.
    workspace = queries.new_empty(tiling.capacity, width)
    table = batch.block_table, batch.block_table.stride(0), batch.positions
    constants = Pages.of(cache, rotations) | overlap(queries)
    columns = triton.cdiv(width, tiling.height)
    for each in batch.passes:
        chunks, tiles = batch.work.chunks[each.chunks], batch.work.tiles[each.tiles]
        heads, own = len(each.heads), slice(each.heads.start, each.heads.stop)
        held = workspace, tiling.capacity // heads
        lanes = max(2 * processors(queries.device) // (columns * heads), 1)
        _expand_latents[(columns, heads, lanes)](
            *(cache, *table, chunks, len(chunks), up[own], *held, width, tiling.height),
            **constants,
            num_warps=8,
            num_stages=launch.stages,
        )
        _attend_expanded[(len(tiles), heads)](
            *(queries[:, own], queries.stride(0), rotations, cache, *table, tiles, *held),
            *(out[:, own], out.stride(0), LOG2_E.value * scale),
            *(key_dim, width - key_dim, tiling.height, launch.keys),
            **constants,
            num_warps=launch.warps,
            num_stages=launch.stages,
        )
