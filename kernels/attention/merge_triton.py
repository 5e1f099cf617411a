"""Joins the results of attention over disjoint pieces of a context."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOKENS = 32  # of one program


@triton.jit(do_not_specialize=["is_first", "is_last"])
def _blend(
    out: tl.tensor,
    sums: tl.tensor,
    log_totals: tl.tensor,
    piece: tl.tensor,
    piece_log_totals: tl.tensor,
    is_first: tl.tensor,
    is_last: tl.tensor,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Adds a piece to the result, which starts and ends in `out`, and is float32 in between."""
    head, token = tl.program_id(0), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    at = ((token * tl.num_programs(0) + head) * DIM)[:, None] + tl.arange(0, DIM)[None, :]
    line = head * tl.num_programs(1) * TOKENS + token
    share = tl.sigmoid(tl.load(piece_log_totals + line) - tl.load(log_totals + line))
    before = tl.load(out + at, is_first != 0, 0.0) + tl.load(sums + at, is_first == 0, 0.0)
    after = before + share[:, None] * (tl.load(piece + at) - before)
    tl.store(out + at, after, is_last != 0)
    tl.store(sums + at, after, is_last == 0)


def blend(
    out: Tensor, sums: Tensor, totals: Tensor, piece: tuple[Tensor, Tensor], first: bool, last: bool
) -> Tensor:
    """Merges `piece` into the running result, and returns the new log-sum-exp of the scores.

    Results are `[tokens, heads, dim]`, and log-sum-exps `[heads, tokens]`.
    """
    tokens, heads, dim = out.shape
    grid = (heads, tokens // _TOKENS)
    _blend[grid](out, sums, totals, *piece, int(first), int(last), dim, _TOKENS)
    return torch.logaddexp(totals, piece[1])
