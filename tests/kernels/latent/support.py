"""A cache of latents and a batch over it, laid out as the engine lays them out."""

from dataclasses import replace

import numpy as np
import torch

from baton.kernels.attention.plan import Spans, Tiling, expand
from baton.kernels.latent.plan import LatentBatch, LatentTiling, LatentWork, plan_latent
from tests.kernels.support import DEVICE, ints, randn

BLOCK_SIZE = 16


def make_latent_batch(shapes, tiling, table, bucket=0):
    """One row for each (new tokens, context), padded as for a graph of `bucket` tokens."""
    counts, contexts = np.array(shapes, np.int32).T
    rows, indices = expand(counts)
    vectors = [rows, (contexts - counts)[rows] + indices]
    planned = contexts + -contexts % 64 if bucket else contexts
    spans = Spans(np.arange(len(counts), dtype=np.int32), -counts, counts, planned)
    work, passes = plan_latent(spans, tiling)
    vectors += work
    if bucket:
        assert tiling.fits_graph(spans)
        sizes = [bucket, bucket, *tiling.most_items(bucket, chunks=4)]
        pairs = zip(vectors, sizes, strict=True)
        vectors = [np.pad(v, [(0, size - len(v)), (0, 0)][: v.ndim]) for v, size in pairs]
    rows, positions, *work = (ints(vector, table.device) for vector in vectors)
    return LatentBatch(spans, table, rows, positions, tiling, LatentWork(*work), passes)


def small_tiling(heads, top_k=0, capacity=4096):
    return replace(LatentTiling.fit(heads, top_k, 0, Tiling.fit(1, 1, 6)), capacity=capacity)


def make_cache(shapes, width, dtype):
    """A cache that is part of wider vectors, its table, and each row's slots. The rest is NaN."""
    blocks = max(context for _, context in shapes) // BLOCK_SIZE + 1
    table = ints(torch.randperm(len(shapes) * blocks) + 1).view(len(shapes), blocks)
    vectors = torch.full(((table.numel() + 1) * BLOCK_SIZE, width + 16), torch.nan, device=DEVICE)
    slots = []
    for row, (_, context) in enumerate(shapes):
        at = torch.arange(context, device=DEVICE)
        slots.append(table[row, at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE)
        vectors[slots[-1]] = randn(context, width + 16)
    return vectors.to(dtype).view(-1, BLOCK_SIZE, width + 16)[..., :width], table, slots


def make_rotations(context, rotary):
    angles = 3 * randn(context, rotary // 2)
    return torch.cat((angles.cos(), angles.sin()), dim=1)


def rotated(x, rotations):
    """`[tokens, ..., width]` in float64, with its last values turned as complex numbers."""
    half = rotations.shape[1] // 2
    turns = torch.complex(*rotations.double().chunk(2, dim=1)).view(-1, *[1] * (x.ndim - 2), half)
    turned = torch.complex(*x[..., -2 * half :].double().chunk(2, dim=-1)) * turns
    return torch.cat((x[..., : -2 * half].double(), turned.real, turned.imag), dim=-1)
