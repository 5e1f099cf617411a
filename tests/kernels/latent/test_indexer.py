"""The indexer's selection against a sort of scores in float64."""

import pytest
import torch

from tests.kernels.latent.support import (
    make_cache,
    make_latent_batch,
    make_rotations,
    rotated,
    small_tiling,
)
from tests.kernels.support import randn

TOP_K = 20


@pytest.mark.parametrize(
    ("heads", "shapes"),
    [
        (16, [(1, 7), (2, 21), (1, 90)]),
        # With one head, half of the scores are zero: the best ones, if its weight is negative.
        pytest.param(1, [(4, 70), (3, 30)], marks=pytest.mark.slow, id="ties"),
        pytest.param(5, [(1, 4500), (3, 22)], marks=pytest.mark.slow, id="long"),
    ],
)
def test_each_token_gets_its_best_keys(kernels, monkeypatch, heads, shapes):
    if "triton" in kernels.select_keys.__module__:  # so that the tokens take turns
        monkeypatch.setattr(f"{kernels.select_keys.__module__}.MOST_SCORES", 300)
    cache, table, slots = make_cache(shapes, 48, torch.float32)
    batch = make_latent_batch(shapes, small_tiling(4, TOP_K), table, bucket=8)
    rotations = make_rotations(max(map(len, slots)), 16)
    queries, weights = randn(8, heads, 48), randn(8, heads)
    selected = kernels.select_keys(queries, weights, rotations, cache, batch)

    asked = rotated(queries, rotations[batch.positions])
    for token in range(batch.spans.counts.sum()):
        own = slots[batch.rows[token]][: batch.positions[token] + 1]
        scores = (
            weights[token].double() @ (asked[token] @ cache.flatten(0, 1)[own].double().T).relu()
        )
        best = own[scores.argsort(descending=True, stable=True)[:TOP_K]]
        assert sorted(selected[token, : len(best)].tolist()) == sorted(best.tolist())
