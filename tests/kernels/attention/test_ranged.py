import pytest
import torch

from baton.kernels.attention.plan import Tiling
from baton.kernels.attention.ranged import KeyRanges
from tests.kernels.support import DEVICE, assert_close, ints, make_batch, randn

HEADS, KV_HEADS, DIM, BLOCK = 4, 2, 16, 16
# (new tokens, context), and the length of the row's encoder input
ROWS = [((1, 300), 200), ((70, 102), 32), ((3, 51), 48), ((2, 9), 0)]


def by_definition(queries, cache, table, ranges, scale, biases):
    rows = [row for row, ((count, _), _) in enumerate(ROWS) for _ in range(count)]
    out = torch.zeros(len(rows), HEADS, DIM, dtype=torch.float64, device=DEVICE)
    for token, row in enumerate(rows):
        first, end = int(ranges.firsts[token]), int(ranges.ends[token])
        seen = torch.arange(first, end, device=DEVICE)
        pairs = cache[:, table[row, seen // BLOCK], :, seen % BLOCK].double()
        keys, values = pairs.repeat_interleave(HEADS // KV_HEADS, dim=2).unbind(1)
        scores = torch.einsum("hd,khd->hk", queries[token].double(), keys) * scale
        if biases is not None:
            scores += biases[:, (end - 1 - seen).clamp(max=biases.shape[1] - 1)]
        out[token] = torch.einsum("hk,khd->hd", scores.softmax(-1), values)
    return out.flatten(1)


@pytest.mark.parametrize("is_cross", [False, True])
def test_each_token_sees_its_own_range(kernels, dtype, is_cross):
    table = ints(torch.randperm(4 * 19).view(4, 19) + 1)
    cache = randn(2, 4 * 19 + 1, KV_HEADS, BLOCK, DIM, dtype=dtype)
    for row, ((_, context), _) in enumerate(ROWS):  # what lies past a sequence may be anything
        cache[:, table[row, context // BLOCK], :, context % BLOCK :] = torch.nan
    cache[:, 0] = torch.nan
    batch = make_batch([shape for shape, _ in ROWS], Tiling.fit(HEADS, KV_HEADS, 16), table)
    assert len(batch.merges), "a split tile must be computed once, whole"
    lengths = ints([length for (count, _), length in ROWS for _ in range(count)])
    ranges, biases = KeyRanges(lengths, batch.positions + 1), randn(HEADS, 20)
    if is_cross:
        ranges, biases = KeyRanges(lengths // 2 * (batch.positions % 3), lengths), None
    queries = randn(len(lengths), HEADS + 2, DIM, dtype=dtype)[:, :HEADS]
    result = kernels.ranged_attention(queries, cache, batch, ranges, 0.3, biases)
    assert_close(result, by_definition(queries, cache, table, ranges, 0.3, biases))


def test_the_tiles_of_a_shared_prefix_are_left_out(kernels):
    table = ints(torch.randperm(4 * 19).view(4, 19) + 1)
    table[1, :8] = table[0, :8]
    cache, queries = randn(2, 4 * 19 + 1, KV_HEADS, BLOCK, DIM), randn(2, HEADS, DIM)
    shapes, tiling = [(1, 300), (1, 200)], Tiling.fit(HEADS, KV_HEADS, 16)
    shared, apart = (make_batch(shapes, tiling, table, shared=each) for each in ([0, 128], None))
    assert shared.short[:, 6].any()
    ranges = KeyRanges(ints([0, 0]), apart.positions + 1)
    results = (
        kernels.ranged_attention(queries, cache, each, ranges, 0.3, None)
        for each in (shared, apart)
    )
    assert_close(*results)
