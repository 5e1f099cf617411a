"""The Triton twin of `accept`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.state.rows import MAX_RUN, STOP_IDS_WIDTH, Rows, Samples


@triton.jit(do_not_specialize=["tokens", "sample_rows", "runs"])
def _accept(
    tokens: tl.tensor,
    counts: tl.tensor,
    rows: Rows,
    stride: tl.tensor,
    sample_rows: tl.tensor,
    runs: tl.tensor,
    RUN: tl.constexpr,
    STOPS: tl.constexpr,
) -> None:
    first = tl.program_id(0)
    run = tl.load(runs + first)
    row = tl.load(sample_rows + first).to(tl.int64) * stride
    length, limit = tl.load(rows.length + row), tl.load(rows.limit + row)
    count = 0
    if (run > 0) & (length < limit):
        step = tl.arange(0, RUN)
        drawn = tl.load(tokens + first + step, step < run, -2)
        stops = tl.load(rows.stop_ids + row + tl.arange(0, STOPS))
        is_stop = tl.max((drawn[:, None] == stops[None, :]).to(tl.int32), 1) > 0
        ends = is_stop | (length + step + 1 >= limit)
        draft = tl.load(rows.tokens + row + length + step, step + 1 < run, -1)
        last = tl.min(tl.where(ends | (drawn != draft), step, RUN))
        ended = tl.max((ends & (step == last)).to(tl.int32)) > 0
        count = last + 1
        tl.store(rows.tokens + row + length + step, drawn, step == last)
        tl.store(rows.length + row, length + count)
        tl.store(rows.limit + row, 0, ended)
    tl.store(counts + first, count)


def accept(tokens: Tensor, rows: Rows, samples: Samples) -> Tensor:
    counts = torch.empty_like(tokens)
    # One warp, so that no thread reads a length that another has already advanced.
    _accept[(len(tokens),)](
        *(tokens, counts, rows, rows.stride, samples.rows, samples.runs, MAX_RUN, STOP_IDS_WIDTH),
        num_warps=1,
    )
    return counts
