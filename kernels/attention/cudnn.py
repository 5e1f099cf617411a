"""The whole chunks of a long prompt on cuDNN, which beats the Triton kernel there on Hopper.

cuDNN reads no block table, and takes long to plan for a new shape. So it gets one shape only: a
chunk against a dense copy of as many keys. The results for the pieces of a context are blended.
"""

import logging

import torch
from torch import Tensor

from baton.kernels.attention import paged_triton
from baton.kernels.attention.merge_triton import blend
from baton.kernels.attention.plan import AttentionBatch, Scoring
from baton.kernels.overlap_triton import is_hopper
from baton.kernels.state.blocks_triton import gather

CHUNK = 8192  # a step's default budget
_DIM = 128  # the only one that has been measured

_log = logging.getLogger(__name__)
_planned: dict[object, bool] = {}


def paged_attention(
    queries: Tensor, cache: Tensor, batch: AttentionBatch, scoring: Scoring
) -> Tensor:
    spans = batch.spans
    if not (_suits(queries, cache, batch, scoring) and spans.contexts[0] % CHUNK == 0):
        return paged_triton.paged_attention(queries, cache, batch, scoring)
    if (slots := batch.derived.get("slots")) is None:
        slots = _slots(batch.block_table[spans.rows[0]], cache, spans.contexts[0])
        batch.derived["slots"] = slots
    return _attend(queries, cache, slots, scoring.scale)


def _slots(blocks: Tensor, cache: Tensor, tokens: int) -> Tensor:
    size = cache.shape[3]
    within = torch.arange(size, dtype=blocks.dtype, device=blocks.device)
    return (blocks[: -(-tokens // size), None] * size + within).flatten()[:tokens]


def _suits(queries: Tensor, cache: Tensor, batch: AttentionBatch, scoring: Scoring) -> bool:
    if len(queries) != CHUNK or len(batch.spans.rows) > 1 or len(batch.tall) <= 1:
        return False
    if scoring.cap or scoring.window or scoring.first_key:
        return False
    if scoring.slopes is not None or scoring.sinks is not None:
        return False
    if (queries.shape[2], queries.element_size(), queries.dtype) != (_DIM, 2, cache.dtype):
        return False
    form = (queries.shape, queries.stride(), queries.dtype, cache.shape[2:], cache.device)
    # Only a worker's trial step has less context than tokens, so no request waits for the plans.
    if form not in _planned and batch.spans.contexts[0] < CHUNK:
        _planned[form] = is_hopper(cache.device) and _plan(queries, cache)
    return _planned.get(form, False)


def _plan(queries: Tensor, cache: Tensor) -> bool:
    """Has cuDNN plan for the shape and load its kernels, using the padding block. False if not."""
    padding = torch.zeros(2 * CHUNK, dtype=torch.int32, device=cache.device)
    try:
        _attend(queries, cache, _slots(padding, cache, 2 * CHUNK), 1)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        _log.warning("long prompts will be a little slower, because cuDNN failed: %s", error)
        return False
    return True


def _attend(queries: Tensor, cache: Tensor, slots: Tensor, scale: float | None) -> Tensor:
    def against(piece: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        keys, values = gather(cache[None], piece).unbind(1)
        result, log_totals, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            queries.transpose(0, 1)[None], keys, values, None, True, 0.0, causal, scale=scale
        )
        return result[0].transpose(0, 1).contiguous(), log_totals.reshape(-1, CHUNK).contiguous()

    *earlier, own = slots.view(-1, CHUNK).unbind()
    out, totals = against(own, causal=True)
    sums = torch.empty_like(out, dtype=torch.float32)
    for piece in earlier:
        ends = piece is earlier[0], piece is earlier[-1]
        totals = blend(out, sums, totals, against(piece, causal=False), *ends)
    return out.flatten(1)
