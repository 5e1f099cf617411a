"""The Triton twin of `sample`, which sorts nothing.

A token's key is its score over the temperature, plus its noise. The token with the highest key is
drawn first and only then checked against the filters. If they drop it, all that they keep scores
higher, so the draw is repeated among those: each round halves the mass left, on average.

Rows skip what they do not ask for, so one CUDA graph serves any mix of requests.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.sampling.noise_triton import gumbel
from baton.kernels.state.rows import STOP_IDS_WIDTH, Rows, Samples

SPARSE_TILE, DRAW_TILE, SCAN_TILE = tl.constexpr(1024), tl.constexpr(4096), tl.constexpr(8192)
STOPS = tl.constexpr(STOP_IDS_WIDTH)
NEVER = tl.constexpr(-float("inf"))
PICK_WARPS = 16


@triton.jit
def _mine(ids: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Loads up to a tile of the first `count` ids, and masks those in this program's range."""
    lane = tl.arange(0, SPARSE_TILE)
    token = tl.load(ids + lane, lane < count, -1)
    return token, (token >= 0) & (token // DRAW_TILE == tl.program_id(1))


@triton.jit
def _bias_and_ban(scores: tl.tensor, rows: Rows, row: tl.tensor, is_early: tl.tensor) -> None:
    biases = tl.load(rows.num_biases + row)
    for base in range(0, biases, SPARSE_TILE):
        token, mine = _mine(rows.bias_ids + row + base, biases - base)
        bias = tl.load(rows.bias_values + row + base + tl.arange(0, SPARSE_TILE), mine)
        tl.store(scores + token, tl.load(scores + token, mine) + bias, mine)
    tl.debug_barrier()
    stop, is_banned = _mine(rows.stop_ids + row, tl.where(is_early, STOPS, 0))
    tl.store(scores + stop, NEVER, is_banned)


@triton.jit
def _mark_seen(marks: tl.tensor, rows: Rows, row: tl.tensor, position: tl.tensor) -> None:
    """Sets bit 0 of each token before `position`, and counts its outputs in the bits above."""
    for base in range(0, position, SPARSE_TILE):
        token, mine = _mine(rows.tokens + row + base, position - base)
        tl.store(marks + token, 1, mine)
    tl.debug_barrier()
    for base in range(tl.load(rows.prompt_length + row), position, SPARSE_TILE):
        token, mine = _mine(rows.tokens + row + base, position - base)
        tl.atomic_add(marks + token, 2, mine, sem="relaxed")


@triton.jit
def _filters(rows: Rows, row: tl.tensor) -> tl.tensor:
    top_k, top_p = tl.load(rows.top_k + row), tl.load(rows.top_p + row)
    is_cut = (top_k > 0) | (top_p < 1) | (tl.load(rows.min_p + row) > 0)
    return is_cut & (tl.load(rows.temperature + row) > 0)


@triton.jit
def adjusted(
    score: tl.tensor,
    scores: tl.tensor,
    keys: tl.tensor,
    ids: tl.tensor,
    inside: tl.tensor,
    rows: Rows,
    row: tl.tensor,
    position: tl.tensor,
) -> tl.tensor:
    """A tile's `score` after biases, bans and penalties. `scores` and `keys` are scratch rows."""
    repetition = tl.load(rows.repetition_penalty + row)
    presence = tl.load(rows.presence_penalty + row)
    frequency = tl.load(rows.frequency_penalty + row)

    is_early = position < tl.load(rows.min_length + row)
    if is_early | (tl.load(rows.num_biases + row) > 0):
        tl.store(scores + ids, score, inside)
        tl.debug_barrier()
        _bias_and_ban(scores, rows, row, is_early)
        tl.debug_barrier()
        score = tl.load(scores + ids, inside, NEVER)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        marks = keys.to(tl.pointer_type(tl.int32))
        tl.store(marks + ids, 0, inside)
        tl.debug_barrier()
        _mark_seen(marks, rows, row, position)
        tl.debug_barrier()
        mark = tl.load(marks + ids, inside, 0, cache_modifier=".cg")
        repeated = tl.where(score > 0, score / repetition, score * repetition)
        times = mark >> 1
        score = tl.where(mark != 0, repeated - times * frequency - (times > 0) * presence, score)

    return tl.where(score > NEVER, score, NEVER)  # a padding row's logits may be NaN


@triton.jit(do_not_specialize=["sample_rows", "offsets", "choices"])
def _draw(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    scores: tl.tensor,
    keys: tl.tensor,
    winners: tl.tensor,
    rows: Rows,
    stride: tl.tensor,
    sample_rows: tl.tensor,
    offsets: tl.tensor,
    choices: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """The highest key, its id and the highest score in one tile of one row.

    A row with filters also leaves its `scores` and `keys` for `_pick`.
    """
    index, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    scores += index * VOCAB
    keys += index * VOCAB
    ids = tile * DRAW_TILE + tl.arange(0, DRAW_TILE)
    inside = ids < VOCAB
    score = tl.load(logits + index * logits_stride + ids, inside, NEVER).to(tl.float32)
    row = tl.load(sample_rows + index).to(tl.int64) * stride
    position = tl.load(rows.length + row) + tl.load(offsets + index)
    temperature, filters = tl.load(rows.temperature + row), _filters(rows, row)
    score = adjusted(score, scores, keys, ids, inside, rows, row, position)
    key = score
    if temperature > 0:
        seed_low, seed_high = tl.load(rows.seed_low + row), tl.load(rows.seed_high + row)
        noise = gumbel(seed_low, seed_high, tl.load(choices + index), position, ids)
        key = score / temperature + noise
    winners += (index * tl.num_programs(1) + tile) * 3
    if filters:
        tl.store(scores + ids, score, inside)
        tl.store(keys + ids, key, inside)
        tl.store(winners + 2, tl.max(score))
    best, at = tl.max(key, 0, return_indices=True)
    tl.store(winners, best)
    tl.store(winners + 1, (tile * DRAW_TILE + at).to(tl.float32))  # exact below 2**24


@triton.jit
def unrank(rank: tl.tensor) -> tl.tensor:
    """Maps the int32 range onto the floats, in order. Both of its ends are NaNs."""
    bits = rank.to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def top_k_bar(scores: tl.tensor, top_k: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """A bar that only the `top_k` highest scores and their ties reach, found two bits at a time."""
    rank = tl.full([], -(2**31), tl.int64)
    step = tl.full([], 2**30, tl.int64)
    while step > 0:
        bars = unrank(rank + step), unrank(rank + 2 * step), unrank(rank + 3 * step)
        # Each lane keeps three counts of 10 bits in one word.
        counts = tl.zeros([SCAN_TILE], tl.int32)
        for base in tl.range(0, VOCAB, SCAN_TILE, loop_unroll_factor=4):
            ids = base + tl.arange(0, SCAN_TILE)
            score = tl.load(scores + ids, ids < VOCAB, NEVER)
            upper = tl.where(score >= bars[2], 0x100401, 0x401)
            counts += tl.where(score >= bars[1], upper, (score >= bars[0]).to(tl.int32))
        low, middle = tl.sum(counts & 0x3FF), tl.sum((counts >> 10) & 0x3FF)
        high = tl.sum(counts >> 20)
        rank += ((low >= top_k).to(tl.int64) + (middle >= top_k) + (high >= top_k)) * step
        step = tl.where((low == top_k) | (middle == top_k) | (high == top_k), 0, step // 4)
    # With fewer than `top_k` finite scores the search ends among the NaNs.
    floor = unrank(rank)
    return tl.where(floor > NEVER, floor, NEVER)


@triton.jit
def scan(
    scores: tl.tensor,
    keys: tl.tensor,
    bar: tl.tensor,
    floors: tl.tuple,
    peak: tl.tensor,
    temperature: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tuple:
    """Scans the tokens that reach the first floor, for rejection sampling.

    Returns their mass, the mass of those over `bar`, and the token with the highest key among those
    over `bar` that reach the second floor, or -1.
    """
    lane = tl.arange(0, SCAN_TILE)
    total = tl.zeros([SCAN_TILE], tl.float32)
    above, best, best_base = total, total + NEVER, tl.zeros([SCAN_TILE], tl.int32)
    for base in tl.range(0, VOCAB, SCAN_TILE, loop_unroll_factor=2):
        score = tl.load(scores + base + lane, base + lane < VOCAB, NEVER)
        key = tl.load(keys + base + lane, base + lane < VOCAB, NEVER)
        mass = tl.where(score >= floors[0], tl.exp((score - peak) * (1 / temperature)), 0.0)
        total += mass
        above += tl.where(score > bar, mass, 0.0)
        wins = (score > bar) & (score >= floors[1]) & (key > best)
        best, best_base = tl.where(wins, key, best), tl.where(wins, base, best_base)
    highest = tl.max(best)
    winner = tl.min(tl.where(best == highest, best_base + lane, VOCAB))
    return tl.sum(total), tl.sum(above), tl.where(highest > NEVER, winner, -1)


@triton.jit(do_not_specialize=["sample_rows"])
def _pick(
    scores: tl.tensor,
    keys: tl.tensor,
    winners: tl.tensor,
    tokens: tl.tensor,
    rows: Rows,
    stride: tl.tensor,
    sample_rows: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    index, tile = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    tiles: tl.constexpr = (VOCAB + DRAW_TILE - 1) // DRAW_TILE
    scores += index * VOCAB
    keys += index * VOCAB
    winners += (index * tiles + tile) * 3
    best, ids = tl.load(winners, tile < tiles, NEVER), tl.load(winners + 1, tile < tiles, VOCAB)
    token = tl.min(tl.where(best == tl.max(best), ids, VOCAB)).to(tl.int32)
    row = tl.load(sample_rows + index).to(tl.int64) * stride
    if _filters(rows, row):
        temperature, top_k = tl.load(rows.temperature + row), tl.load(rows.top_k + row)
        top_p, min_p = tl.load(rows.top_p + row), tl.load(rows.min_p + row)
        peak = tl.max(tl.load(winners + 2, tile < tiles, NEVER))
        top_k_floor = tl.full([], NEVER, tl.float32)
        if top_k > 0:
            top_k_floor = top_k_bar(scores, top_k, VOCAB)
        floor = tl.maximum(top_k_floor, peak + temperature * tl.log(min_p))
        is_dropped = tl.full([], True, tl.int1)
        while is_dropped:
            score = tl.load(scores + token)
            floors = top_k_floor, floor
            total, above, rival = scan(scores, keys, score, floors, peak, temperature, VOCAB)
            is_dropped = (rival >= 0) & ((score < floor) | ((top_p < 1) & (above >= top_p * total)))
            token = tl.where(is_dropped, rival, token)
    tl.store(tokens + index, token)


def sample(logits: Tensor, rows: Rows, samples: Samples) -> Tensor:
    count, vocab = logits.shape
    tiles = triton.cdiv(vocab, DRAW_TILE.value)
    scores, keys = (logits.new_empty(count, vocab, dtype=torch.float32) for _ in range(2))
    winners, tokens = scores.new_empty(count, tiles, 3), scores.new_empty(count, dtype=torch.int32)
    _draw[(count, tiles)](
        *(logits, logits.stride(0), scores, keys, winners, rows, rows.stride),
        *(samples.rows, samples.offsets, samples.choices, vocab),
        num_warps=8,
    )
    _pick[(count,)](
        *(scores, keys, winners, tokens, rows, rows.stride, samples.rows),
        *(vocab, triton.next_power_of_2(tiles)),
        num_warps=PICK_WARPS,
    )
    return tokens
