"""Inputs for kernels, laid out as the engine lays them out."""

import numpy as np
import torch

from baton.kernels.attention.plan import AttentionBatch, Spans, expand
from baton.kernels.attention.shared_prefix import most_tiles, plan_shared_work
from baton.kernels.state.rows import MAX_RUN, STOP_IDS_WIDTH, Rows, Samples

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter's products are wrong in bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_FLOATS = {"temperature": 0, "top_p": 1, "min_p": 0, "bias_values": 0, "repetition_penalty": 1}
_FLOATS |= {"presence_penalty": 0, "frequency_penalty": 0}


def ints(values, device=DEVICE):
    return torch.as_tensor(np.asarray(values), dtype=torch.int32, device=device)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def strided(cache):
    """A layer's KV as a pool with several groups holds it: both planes within each block."""
    _, blocks, *inner = cache.shape
    memory = cache.new_zeros(blocks, 2 * cache[0, 0].numel() + 384)
    return memory[:, 128:-256].view(blocks, 2, *inner).transpose(0, 1).copy_(cache)


def assert_close(actual, exact):
    """`actual` is `exact` up to the rounding of its own type."""
    tolerance = _TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.double(), exact.double(), atol=tolerance, rtol=tolerance)


def make_rows(count, context=64, blocks=8, biases=8, device=DEVICE, **columns):
    """Unused, greedy rows with no penalties, but for the given columns."""
    widths = {"bias_ids": biases, "bias_values": biases, "stop_ids": STOP_IDS_WIDTH}
    widths |= {"block_table": blocks, "tokens": context + MAX_RUN}
    sizes = [widths.get(name, 1) for name in Rows._fields]
    table = torch.zeros(count, sum(sizes), dtype=torch.int32, device=device)
    views = {}
    for name, view in zip(Rows._fields, table.split(sizes, dim=1), strict=True):
        view = view if name in widths else view[:, 0]
        views[name] = view.view(torch.float32).fill_(_FLOATS[name]) if name in _FLOATS else view
    views["stop_ids"].fill_(-1)
    for name, value in columns.items():
        value = torch.as_tensor(value, device=device)
        (views[name][:, : value.shape[-1]] if name in widths else views[name]).copy_(value)
    return Rows(**views)


def make_samples(rows, offsets=0, choices=0, runs=1, device=DEVICE):
    vectors = np.broadcast_arrays(rows, offsets, choices, runs)
    return Samples(*(ints(vector.copy(), device) for vector in vectors))


def make_batch(shapes, tiling, block_table, bucket=0, planned_contexts=None, shared=None):
    """One row for each (new tokens, context), padded as for a graph of `bucket` tokens."""
    device = block_table.device
    counts, contexts = np.array(shapes, np.int32).T
    owners, indices = expand(counts)
    positions = (contexts - counts)[owners] + indices
    spans = Spans(np.arange(len(counts), dtype=np.int32), -counts, counts, contexts)
    if planned_contexts is not None:
        spans = spans._replace(contexts=np.array(planned_contexts, np.int32))
    if shared is not None:
        spans = spans._replace(shared=np.array(shared, np.int32))
    short, tall, merges = plan_shared_work(spans, tiling)
    if bucket:
        positions = np.pad(positions, (0, bucket - len(positions)))
        items = tiling.most_short_items(most_tiles(bucket))
        short = np.pad(short, ((0, items - len(short)), (0, 0)))
        merges = np.pad(merges, ((0, bucket - len(merges)), (0, 0)))
    vectors = (ints(vector, device) for vector in (positions, short, tall, merges))
    return AttentionBatch(spans, tiling, block_table, *vectors, spans.chunks)
