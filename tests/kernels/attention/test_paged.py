"""Paged attention against a softmax written out in float64, and the plan that cuts it up."""

import numpy as np
import pytest
import torch

from baton.kernels.attention.plan import Scoring, Spans, Tiling, plan_work
from baton.kernels.attention.shared_prefix import most_tiles, plan_shared_work
from tests.kernels.support import DEVICE, assert_close, ints, make_batch, randn, strided

LLAMA = Scoring()


def check(
    kernels, dtype, shapes, heads=(8, 2, 64), block_size=16, scoring=LLAMA, stored=None, **padding
):
    """`shapes` holds each row's (new tokens, context). Whatever no row has written is NaN."""
    heads, kv_heads, dim = heads
    width = max(context for _, context in shapes) // block_size + 1
    table = ints(torch.randperm(len(shapes) * width) + 1).view(len(shapes), width)
    cache = torch.full((2, table.numel() + 1, kv_heads, block_size, dim), torch.nan, dtype=dtype)
    cache = cache.to(DEVICE)
    batch = make_batch(shapes, Tiling.fit(heads, kv_heads, 24), table, **padding)
    # As in a model, the queries are a view of wider rows.
    queries = randn(len(batch.positions), heads + 2 * kv_heads, dim, dtype=dtype)[:, :heads]

    exact, written = [], None
    for row, (count, context) in enumerate(shapes):
        at = torch.arange(context, device=DEVICE)
        before, written = written, randn(context, 2, kv_heads, dim, dtype=dtype)
        if common := padding.get("shared", [0] * len(shapes))[row]:
            written[:common] = before[:common]
            if not scoring.window:  # a window's blocks are each row's own
                table[row, : common // block_size] = table[row - 1, : common // block_size]
        written = written.to(stored or dtype).to(dtype)
        cache[:, table[row, at // block_size], :, at % block_size] = written
        keys, values = written.double().repeat_interleave(heads // kv_heads, dim=2).unbind(1)
        asked = queries[batch.spans.starts[row] :][:count].double()
        position = at[-count:, None]
        seen = (at <= position) & ((at >= scoring.first_key) | (at == position))
        scores = torch.einsum("qhd,khd->hqk", asked, keys) * (scoring.scale or dim**-0.5)
        if scoring.cap:
            scores = scoring.cap * (scores / scoring.cap).tanh()
        if scoring.slopes is not None:
            scores -= scoring.slopes[:, None, None] * (position - at)
        if scoring.window:
            seen &= position - at < scoring.window
            if scoring.chunked:
                seen &= position // scoring.window == at // scoring.window
            behind = at[: max(context - count + 1 - scoring.window, 0)]
            if scoring.chunked:
                behind = at[: (context - count) // scoring.window * scoring.window]
            cache[:, table[row, behind // block_size], :, behind % block_size] = torch.nan
        scores = scores.masked_fill(~seen, -torch.inf)
        if scoring.sinks is not None:
            scores = torch.cat((scores, scoring.sinks[:, None, None].expand(-1, count, 1)), dim=-1)
        weights = scores.softmax(dim=-1)[..., :context]
        exact.append(torch.einsum("hqk,khd->qhd", weights, values).flatten(1))
    exact = torch.cat(exact)
    cache = cache.to(stored or dtype)
    if scoring.window:  # such a model has several cache groups, and so strided blocks
        cache = strided(cache)
    assert_close(kernels.paged_attention(queries, cache, batch, scoring)[: len(exact)], exact)
    return batch


def test_the_ends_of_chunks_alone(kernels):
    shapes = [(70, 90), (1, 50), (17, 17), (200, 200)]
    cache, queries = randn(2, 14, 2, 16, 32), randn(288, 4, 32)
    table = torch.arange(1, 14, dtype=torch.int32, device=DEVICE).repeat(4, 1)
    batch, ends = make_batch(shapes, Tiling.fit(4, 2, 8), table), [69, 70, 87, 287]
    assert len(batch.ends_only().tall) == 3 < len(batch.tall)
    few, whole = (
        kernels.paged_attention(queries, cache, b, Scoring()) for b in (batch.ends_only(), batch)
    )
    assert torch.equal(few[ends], whole[ends])


@pytest.mark.parametrize("pieces", [2, 4])
@pytest.mark.usefixtures("triton_twins")
def test_blending_the_pieces_of_a_context(dtype, pieces):
    from baton.kernels.attention.merge_triton import blend

    scores, values = 3 * randn(3, 64, pieces, 10), randn(3, pieces, 10, 16)
    results = torch.einsum("hqpk,hpkd->pqhd", scores.softmax(-1), values).to(dtype).contiguous()
    logs = scores.logsumexp(-1).permute(2, 0, 1).contiguous()
    out, totals, sums = results[0], logs[0], torch.full_like(results[0], torch.nan).float()
    for at in range(1, pieces):
        totals = blend(out, sums, totals, (results[at], logs[at]), at == 1, at == pieces - 1)
    exact = scores.flatten(2).softmax(-1) @ values.flatten(1, 2)
    assert_close(out, exact.transpose(0, 1))


@pytest.mark.skipif(DEVICE.type != "cuda", reason="cuDNN needs a GPU")
@pytest.mark.parametrize(("context", "calls"), [(8192, 1), (16384, 2), (32768, 4), (8208, 0)])
def test_whole_chunks_of_a_long_prompt(triton_twins, monkeypatch, context, calls):
    from baton.kernels.attention import cudnn

    def run(**trial):
        shapes, scoring = [(8192, context)], Scoring(scale=0.2)
        check(triton_twins, torch.bfloat16, shapes, (2, 1, 128), scoring=scoring, **trial)

    run(planned_contexts=[1])
    gathers, gather = [], cudnn.gather
    monkeypatch.setattr(cudnn, "gather", lambda *a: gathers.append(a) or gather(*a))
    run()
    assert len(gathers) == calls * cudnn.is_hopper(DEVICE)


def test_a_mix_of_decoding_verifying_and_prompt_chunks(kernels, dtype):
    shapes = [(1, 1), (5, 300), (70, 70), (1, 129), (17, 290), (16, 16), (1, 64)]
    batch = check(kernels, dtype, shapes)
    assert min(len(batch.tall), len(batch.merges)) > 0


@pytest.mark.parametrize("heads", [(4, 1, 128), (3, 3, 80)])
def test_a_float8_cache(kernels, dtype, fp8, heads):
    check(kernels, dtype, [(3, 200), (40, 150), (1, 7)], heads, stored=fp8)


@pytest.mark.parametrize("heads", [(9, 3, 64), (2, 2, 80), (4, 1, 128), (7, 1, 8), (2, 1, 256)])
def test_head_shapes(kernels, dtype, heads):
    check(kernels, dtype, [(3, 140), (45, 180)], heads)


@pytest.mark.slow
@pytest.mark.parametrize("window", [0, 50])
def test_programs_share_the_tall_tiles_of_heads_of_512(kernels, dtype, monkeypatch, window):
    if DEVICE.type == "cpu":  # 16-bit types then divide the values, and float32 the rows
        monkeypatch.setattr("baton.kernels.attention.paged_triton.is_hopper", lambda _: True)
    scoring = Scoring(window=window)
    check(kernels, dtype, [(3, 140), (21, 90)], (8, 1, 512), scoring=scoring)


def test_an_odd_head_size(kernels):
    check(kernels, torch.float32, [(1, 33), (21, 40)], (3, 1, 7))


def test_more_query_heads_than_a_short_tile_holds(kernels):
    check(kernels, torch.float32, [(2, 140), (17, 20)], (71, 1, 16))


@pytest.mark.parametrize("block_size", [4, 24, 256])
def test_block_sizes(kernels, dtype, block_size):
    check(kernels, dtype, [(1, 270), (20, 150)], block_size=block_size)


@pytest.mark.parametrize("first_key", [1, 150])
def test_keys_before_the_first_are_hidden(kernels, dtype, first_key):
    check(kernels, dtype, [(2, 200), (20, 20), (1, 1)], scoring=Scoring(first_key=first_key))


@pytest.mark.parametrize("window", [1, 37, 200])
def test_keys_behind_a_window_are_neither_seen_nor_read(kernels, dtype, window):
    shapes = [(1, 400), (5, 259), (40, 300), (30, 30), (1, 37), (1, 38)]
    check(kernels, dtype, shapes, (4, 2, 32), scoring=Scoring(window=window))


def test_keys_before_a_chunk_are_neither_seen_nor_read(kernels, dtype):
    shapes = [(1, 399), (5, 203), (40, 320), (30, 30), (1, 100), (1, 101)]
    check(kernels, dtype, shapes, (4, 2, 32), scoring=Scoring(window=100, chunked=True))


@pytest.mark.parametrize("window", [0, 37])
def test_sinks_count_once_however_a_context_is_split(kernels, dtype, window):
    scoring = Scoring(window=window, sinks=torch.tensor([-30.0, 2, 4, 6], device=DEVICE))
    batch = check(kernels, dtype, [(2, 300), (40, 90), (1, 1)], (4, 2, 32), scoring=scoring)
    assert len(batch.merges) > 0


def test_capped_scores_with_a_scale_of_their_own(kernels, dtype):
    check(kernels, dtype, [(2, 200), (40, 150)], (4, 2, 32), scoring=Scoring(scale=0.4, cap=3))


@pytest.mark.parametrize("kv_heads", [2, 6])
def test_alibi(kernels, dtype, kv_heads):
    slopes = 0.5 ** torch.arange(1.0, 7, device=DEVICE)
    check(kernels, dtype, [(2, 200), (40, 150)], (6, kv_heads, 32), scoring=Scoring(slopes=slopes))


@pytest.mark.parametrize("planned", [[900, 900], [1, 130]])
def test_a_padded_plan_made_for_other_lengths(kernels, dtype, planned):
    check(kernels, dtype, [(1, 70), (3, 260)], bucket=8, planned_contexts=planned)


def test_more_merges_than_programs_that_merge(kernels):
    batch = check(kernels, torch.float32, [(16, 200)] * 5, (2, 1, 16), bucket=96)
    assert batch.merges[:, 2].count_nonzero() == 80


def test_a_long_context_in_many_splits(kernels, dtype):
    batch = check(kernels, dtype, [(2, 1300)], (4, 1, 128))
    assert len(batch.short) == 20


# Five rows after one prefix, which one of them leaves early; a loner; two more; and a prompt.
SHARING = [(1, 330), (1, 321), (3, 500), (1, 270), (1, 257), (1, 90), (1, 140), (1, 700), (20, 40)]
SHARED = [0, 320, 320, 256, 256, 0, 0, 128, 0]


@pytest.mark.parametrize("heads", [(8, 2, 32), (3, 3, 16), (7, 1, 16)])
def test_rows_read_a_shared_prefix_together(kernels, dtype, heads):
    batch = check(kernels, dtype, SHARING, heads, shared=SHARED, bucket=32)
    assert set(batch.short[:, 6].tolist()) == {0, 128, 256}


@pytest.mark.parametrize(
    "scoring",
    [
        {"window": 100},
        {"first_key": 5, "cap": 3},
        {"sinks": [-30.0, 2, 4, 6]},
        {"sinks": [-30.0, 2, 4, 6], "window": 300},
        {"slopes": [0.5, 0.1, 0.01, 0.001]},
    ],
    ids="-".join,
)
def test_a_shared_prefix_under_other_scoring(kernels, scoring):
    fields = {
        k: torch.tensor(v, device=DEVICE) if type(v) is list else v for k, v in scoring.items()
    }
    check(kernels, torch.float32, SHARING, (4, 2, 16), scoring=Scoring(**fields), shared=SHARED)


def test_a_row_that_has_ended_still_lends_its_prefix(kernels):
    cache, queries = randn(2, 14, 1, 16, 16), randn(3, 2, 16)
    table = torch.arange(1, 14, dtype=torch.int32, device=DEVICE).repeat(3, 1)
    shapes, tiling = [(1, 200), (1, 190), (1, 180)], Tiling.fit(2, 1, 8)
    batch = make_batch(shapes, tiling, table, shared=[0, 128, 128])
    batch.positions[0] = 0
    shared = kernels.paged_attention(queries, cache, batch, LLAMA)
    apart = kernels.paged_attention(queries, cache, make_batch(shapes, tiling, table), LLAMA)
    assert_close(shared[1:], apart[1:])
    assert shared.isfinite().all()


def test_shared_plans_give_each_token_its_keys_once_and_fit_their_buffers():
    random, plans_that_share = np.random.default_rng(0), 0
    for _ in range(300):
        tiling = Tiling.fit(int(random.choice([8, 24, 32, 128])), 8, int(random.integers(1, 133)))
        counts = random.choice([1, 1, 1, 1, 2, 5, 16], random.integers(1, 40)).astype(np.int32)
        shared = random.choice([0, 48, *[528, 1000] * 4], len(counts)).astype(np.int32)
        contexts = 1000 + counts + (2 ** random.uniform(0, 15, len(counts))).astype(np.int32)
        rows, shared[0] = np.arange(len(counts), dtype=np.int32), 0
        short, _, merges = plan_shared_work(Spans(rows, -counts, counts, contexts, shared), tiling)

        assert len(short) <= tiling.most_short_items(most_tiles(int(counts.sum())))
        plans_that_share += short[:, 6].any()
        merged = {token: parts.reshape(2, 3) for token, parts in ((m[0], m[1:]) for m in merges)}
        for token, row in enumerate(np.repeat(rows, counts)):
            mine = np.flatnonzero((short[:, 1] <= token) & (token < short[:, 1] + short[:, 2]))
            own, lent = short[mine[short[mine, 6] == 0]], short[mine[short[mine, 6] > 0]]
            for items in own, lent:
                assert items[:, 3].tolist() == list(range(len(items)))
                assert (items[:, 4] == len(items)).all()
            assert set(own[:, 0]) == {row}
            assert set(own[:, 5]) == (set(lent[:, 6]) or {0})
            assert all((shared[item[0] + 1 : row + 1] >= item[6]).all() for item in lent)
            named = [
                (item, index)
                for first, splits, index in merged.get(token, ())
                for item in range(first, first + splits)
            ]
            assert sorted(named) == [(at, token - short[at, 1]) for at in mine if len(mine) > 1]
    assert plans_that_share > 100


def test_plans_cover_each_token_once_and_fit_their_buffers():
    random = np.random.default_rng(0)
    for _ in range(300):
        tiling = Tiling.fit(int(random.choice([8, 24, 32, 64])), 8, int(random.integers(1, 133)))
        counts = random.choice([1, 1, 1, 5, 16, 17, 200], random.integers(1, 40)).astype(np.int32)
        contexts = counts + (2 ** random.uniform(0, 15, len(counts))).astype(np.int32)
        rows = np.arange(len(counts), dtype=np.int32)
        short, tall, merges = plan_work(Spans(rows, -counts, counts, contexts), tiling)

        owners, shares, split_tokens = np.repeat(rows, counts), np.zeros(counts.sum()), set()
        for item, (row, first, count, _, splits, *_) in enumerate([*short, *tall]):
            assert (owners[first : first + count] == row).all()
            shares[first : first + count] += 1 / splits
            if splits > 1:
                assert item < tiling.split_items
                split_tokens.update(range(first, first + count))
        np.testing.assert_allclose(shares, 1)
        assert sorted(merges[:, 0]) == sorted(split_tokens)
        assert len(short) <= tiling.most_short_items(int(counts.sum()))
