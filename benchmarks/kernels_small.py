"""The groups of `kernels_speed` for the small kernels of a step, and for experts and adapters.

With few rows, the inputs stay in L2 as they do in a step, and a launch outlasts the limit by far.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from baton.kernels.experts.moe import Experts
from baton.kernels.experts.routing import Router
from baton.kernels.linear.lora import Stack, plan_tiles
from baton.kernels.state.rows import STOP_IDS_WIDTH
from benchmarks.kernels_timing import (
    BLOCK_SIZE,
    DIM,
    HEADS,
    HIDDEN,
    INNER,
    KV_HEADS,
    LAYERS,
    VOCAB,
    Card,
    Result,
    randn,
    time_calls,
)
from tests.kernels.support import ints, make_rows, make_samples

ROWS = (1, 64, 8192)
CALLS = 16  # in one graph
QKV_WIDTHS = (HEADS * DIM, KV_HEADS * DIM, KV_HEADS * DIM)


def norm(card: Card) -> Iterator[Result]:
    for rows in ROWS:
        x, residual = randn(rows, HIDDEN), randn(rows, HIDDEN)
        call = partial(card.kernels.add_norm, x, residual, card.gain, None, 1e-5)
        limit = card.limit(4 * x.nbytes + card.gain.nbytes)
        yield Result(f"add and norm, {rows} rows", time_calls([call] * CALLS), limit)


def rope(card: Card) -> Iterator[Result]:
    for rows in ROWS:
        qkv, positions = randn(rows, sum(QKV_WIDTHS)), ints(np.arange(rows))
        store = partial(card.kernels.rope_and_store, qkv, card.rotations, positions)
        micros = time_calls([partial(store, positions + i * rows, card.pool) for i in range(CALLS)])
        limit = card.limit(2 * qkv.nbytes + card.rotations[:rows].nbytes)
        yield Result(f"RoPE and cache write, {rows} rows", micros, limit)


def activation(card: Card) -> Iterator[Result]:
    for rows in ROWS:
        x = randn(rows, 2 * INNER)
        micros = time_calls([partial(card.kernels.activate, x)] * CALLS)
        yield Result(f"gated SiLU, {rows} rows", micros, card.limit(1.5 * x.nbytes))


def experts(card: Card) -> Iterator[Result]:
    """Times a layer of Qwen3-30B-A3B. Each call is routed anew, and reads the experts it chose."""
    count, chosen, hidden, inner = 128, 8, 2048, 768
    weights = randn(count, 2 * inner, hidden, std=0.02), randn(count, hidden, inner, std=0.02)
    layer, size = Experts(*weights, 0, Router(chosen, True)), 3 * inner * hidden
    for rows in ROWS:
        x, routings = randn(rows, hidden), [randn(rows, count) for _ in range(CALLS)]
        micros = time_calls([partial(card.kernels.mix_experts, x, r, layer) for r in routings])
        used = sum(len(r.topk(chosen).indices.unique()) for r in routings) / CALLS
        limit = card.limit(2 * used * size + 2 * x.nbytes, 2 * rows * chosen * size)
        library = time_calls([_grouped_products(layer, r, chosen) for r in routings[:4]])
        yield Result(f"{chosen} of {count} experts, {rows} rows", micros, limit, library)


def _grouped_products(layer: Experts, logits: torch.Tensor, chosen: int) -> Callable[[], object]:
    """The two products alone in torch's `_grouped_mm`, on rows that are already sorted."""
    counts = logits.topk(chosen).indices.flatten().bincount(minlength=logits.shape[1])
    ends, weights = counts.cumsum(0, dtype=torch.int32), (layer.gate_up, layer.down)
    pairs = [(randn(len(logits) * chosen, each.shape[2]), each.mT) for each in weights]
    return lambda: [torch._grouped_mm(x, weight, ends) for x, weight in pairs]


def lora(card: Card) -> Iterator[Result]:
    """Times the adapters' products, with the adapters dealt out to the rows."""
    count, rank, outputs = 8, 16, sum(QKV_WIDTHS)
    shapes = (count, len(QKV_WIDTHS) * rank, HIDDEN), (count, outputs, rank), (count, outputs)
    stacks = [Stack(*(randn(*s, std=0.02) for s in shapes), QKV_WIDTHS) for _ in range(LAYERS)]
    size = stacks[0].a[0].numel() + stacks[0].b[0].numel()
    for rows in ROWS:
        x, y, used = randn(rows, HIDDEN), randn(rows, outputs), min(rows, count)
        tiles = ints(plan_tiles(np.arange(rows, dtype=np.int32) % count + 1))
        add = partial(card.kernels.add_adapters, y, x)
        micros = time_calls([partial(add, stack, tiles, False) for stack in stacks])
        limit = card.limit(2 * used * size + x.nbytes + 2 * y.nbytes, 2 * rows * size)
        yield Result(f"LoRA of rank {rank} on qkv, {rows} rows, {used} in use", micros, limit)


def masks(card: Card) -> Iterator[Result]:
    for rows in (1, 64):
        words = ints(np.random.default_rng(0).integers(-(2**31), 2**31, (rows, VOCAB // 32), "i4"))
        logits, mask_rows = [randn(rows, VOCAB) for _ in range(CALLS)], ints(np.arange(rows))
        micros = time_calls(
            [partial(card.kernels.mask_logits, x, words, mask_rows) for x in logits]
        )
        limit = card.limit(2 * logits[0].nbytes + words.nbytes)
        yield Result(f"grammar masks, {rows} rows", micros, limit)


def accept(card: Card) -> Iterator[Result]:
    """Times accepting drafts. All are right, and the rows have room for what replays append."""
    for rows, run in [(1, 1), (16, 5), (256, 1)]:
        state, index = make_rows(rows, context=4096, length=1, limit=4096), np.arange(rows * run)
        samples = make_samples(index // run, index % run, runs=run * (index % run == 0))
        call = partial(card.kernels.accept, torch.zeros_like(samples.rows), state, samples)
        # A sample has a token, a draft, a row, a run and a count. A row has a length and a limit.
        limit = card.limit(4 * rows * (5 * run + 2 + STOP_IDS_WIDTH))
        yield Result(f"accept, {rows} x {run} samples", time_calls([call] * CALLS), limit)


def inputs(card: Card) -> Iterator[Result]:
    for rows, new in [(1, 1), (256, 1), (4, 2048)]:
        state = make_rows(rows, context=4096, blocks=4096 // BLOCK_SIZE, length=2048, limit=4096)
        index = np.arange(rows * new)
        token_rows, offsets = ints(index // new), ints(index % new - new)
        call = partial(card.kernels.prepare_inputs, state, token_rows, offsets, BLOCK_SIZE)
        # A token's row, offset and id are read, and its id, position and slot are written.
        limit = card.limit(6 * token_rows.nbytes)
        yield Result(f"inputs, {rows} x {new} new", time_calls([call] * CALLS), limit)


GROUPS = (norm, rope, activation, experts, lora, masks, accept, inputs)
