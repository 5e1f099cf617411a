"""Latent attention against each head's keys and values, written out in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from baton.kernels.attention.plan import Spans
from baton.kernels.latent.attention import LatentWeights
from baton.kernels.latent.plan import plan_latent
from tests.kernels.latent.support import (
    make_cache,
    make_latent_batch,
    make_rotations,
    rotated,
    small_tiling,
)
from tests.kernels.support import DEVICE, assert_close, ints, randn

SIZES = (64, 32, 16, 48)  # the latent's rank, and a head's key, rotary values and value
slow = pytest.mark.slow


def check(kernels, dtype, shapes, tiling, sizes=SIZES, stored=None, bucket=0, hides_first=False):
    """`shapes` holds each row's (new tokens, context)."""
    (rank, key_dim, rotary, value_dim), heads = sizes, tiling.heads
    cache, table, slots = make_cache(shapes, rank + rotary, stored or dtype)
    batch = make_latent_batch(shapes, tiling, table, bucket)
    rotations = make_rotations(max(map(len, slots)), rotary)
    up = (randn(heads, key_dim + value_dim, rank) * rank**-0.5).to(dtype)
    weights = LatentWeights(up, key_dim, rotations, (key_dim + rotary) ** -0.5, hides_first)
    queries = randn(len(batch.positions), heads + 1, key_dim + rotary, dtype=dtype)[:, :heads]
    if top_k := tiling.top_k:
        batch.selected = ints(np.zeros((len(queries), top_k)))

    exact = []
    for first, (count, context), own in zip(batch.spans.starts, shapes, slots, strict=True):
        latents, shared = cache.double().flatten(0, 1)[own].split([rank, rotary], dim=1)
        keys, values = (latents @ up.double().mT).split([key_dim, value_dim], dim=2)
        keys = torch.cat((keys, shared.expand(heads, -1, -1)), dim=2)
        asked = rotated(queries[first : first + count], rotations[context - count : context])
        seen = torch.ones(context, context, dtype=torch.bool, device=DEVICE).tril()[-count:]
        for token in range(count if top_k else 0):
            chosen = torch.randperm(context - count + token + 1, device=DEVICE)[:top_k]
            batch.selected[first + token, : len(chosen)] = own[chosen].int()
            seen[token] = torch.isin(torch.arange(context, device=DEVICE), chosen)
        if hides_first:
            seen[count == context :, 0] = False
        scores = (asked.transpose(0, 1) @ keys.mT * weights.scale).masked_fill(~seen, -torch.inf)
        exact.append((scores.softmax(-1) @ values).transpose(0, 1).flatten(1))
    exact = torch.cat(exact)
    assert_close(kernels.latent_attention(queries, cache, weights, batch)[: len(exact)], exact)
    return batch


def test_a_mix_of_decoding_verifying_and_prompt_chunks(kernels, dtype):
    shapes = [(1, 1), (5, 130), (20, 20), (17, 140), (30, 100)]
    work = check(kernels, dtype, shapes, small_tiling(2)).work
    assert (len(work.tokens), len(work.chunks)) == (23, 2)
    assert len(work.merges)


@slow
def test_padded_as_for_a_graph(kernels):
    check(kernels, torch.float32, [(1, 70), (140, 200), (3, 9)], small_tiling(2), bucket=160)


@slow
def test_contexts_that_take_turns_in_the_workspace(kernels):
    shapes = [(20, 20), (18, 40), (40, 100), (17, 30)]
    passes = check(kernels, torch.float32, shapes, small_tiling(3, capacity=200)).passes
    assert [(p.chunks.start, len(p.heads)) for p in passes] == [(0, 3), (2, 2), (2, 1), (3, 3)]


@slow
@pytest.mark.parametrize(("heads", "sizes"), [(33, SIZES), (3, (40, 24, 6, 20))])
def test_heads_and_sizes_that_fill_no_tile(kernels, heads, sizes):
    check(kernels, torch.float32, [(2, 140), (1, 3), (17, 17)], small_tiling(heads), sizes)


@slow
def test_a_float8_cache(kernels, fp8):
    check(kernels, torch.float16, [(3, 140), (20, 50)], small_tiling(2), stored=fp8)


@slow
@pytest.mark.parametrize(("shapes", "bucket"), [([(2, 300)], 4), ([(1, 5), (18, 140)], 0)])
def test_selected_keys(kernels, shapes, bucket):
    check(kernels, torch.float32, shapes, small_tiling(3, top_k=130), bucket=bucket)


@slow
@pytest.mark.parametrize("top_k", [0, 130])
def test_a_draft_head_does_not_see_the_first_key(kernels, top_k):
    check(kernels, torch.float32, [(3, 3), (1, 9)], small_tiling(3, top_k), hides_first=True)


@pytest.mark.parametrize("eps", [None, 0.1])
def test_storing(kernels, dtype, eps):
    x, rotations = randn(3, 60, dtype=dtype)[:, 10:], make_rotations(9, 10)
    positions, slots = ints([8, 0, 3]), ints([5, 16, 47])
    vectors = x.new_zeros(3, 16, 64)
    kernels.store_latents(x, eps, rotations, positions, slots, vectors[..., 4:54])

    turned = rotated(x, rotations[positions])
    if eps:
        turned[:, :40] = F.rms_norm(turned[:, :40], (40,), eps=eps)
    exact = turned.new_zeros(48, 64)
    exact[slots, 4:54] = turned
    assert_close(vectors.view(48, 64), exact)


def test_float8_saturates(kernels, fp8):
    x, unturned = torch.tensor([[1e4, -1.5, 0.25, -1e4], [1, 1, 0, 0]], device=DEVICE)[:, None]
    cache = torch.zeros(1, 16, 8, device=DEVICE).to(fp8)
    kernels.store_latents(x.repeat(1, 2), None, unturned, ints([0]), ints([3]), cache)
    assert cache[0, 3].float().tolist() == [448, -1.5, 0.25, -448] * 2


@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(0, 3000)), min_size=1, max_size=6),
    st.sampled_from([1, 5, 16, 43, 128]),
    st.sampled_from([0, 200]),
)
def test_a_plan_covers_each_token_and_head_once_within_its_bounds(shapes, heads, top_k):
    counts, cached = np.array(shapes, np.int32).T
    spans = Spans(np.arange(len(counts), dtype=np.int32), -counts, counts, cached + counts)
    tiling = small_tiling(heads, top_k, capacity=20_000)
    work, passes = plan_latent(spans, tiling)
    assert (np.array(list(map(len, work))) <= tiling.most_items(counts.sum(), len(counts))).all()
    assert (work.items[:, 4] > 1).sum() <= tiling.absorbed.split_items
    assert (len(passes) == 1) == tiling.fits_graph(spans)

    covered = np.zeros((counts.sum(), heads), int)
    for _, first, count, split, *_ in work.items:
        covered[first : first + count] += split == 0
    assert (np.flatnonzero(covered[:, 0]) == work.tokens - 1).all()
    for each in passes:
        rows, _, bases = work.chunks[each.chunks].T
        ends = bases + spans.contexts[rows]
        assert (ends <= [*bases[1:], tiling.capacity // len(each.heads)]).all()
        for row, first, count, base in work.tiles[each.tiles]:
            assert base == bases[rows == row]
            covered[first : first + count, each.heads] += 1
    assert (covered == 1).all()
