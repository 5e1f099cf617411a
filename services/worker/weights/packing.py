"""Where a trainer's tensors lie in the bytes that it broadcasts, and where it cuts those bytes."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from baton.proto.errors import SetupError
from baton.proto.weights import Packing

_ALIGNMENT = 16


class Layout(NamedTuple):
    offsets: list[int]  # of each tensor
    broadcasts: list[range]


def lay_out(sizes: Sequence[int], packing: Packing, buffer_bytes: int) -> Layout:
    """Works out each tensor's offset, and the bytes of each broadcast.

    `sizes` are the tensors', in bytes and in the order of sending.
    """
    if packing == "aligned":
        return _aligned(sizes, buffer_bytes)
    if packing != "unknown":
        return _whole(sizes, buffer_bytes if packing == "whole" else 0)
    if (layout := _aligned(sizes, buffer_bytes)) != _whole(sizes, buffer_bytes):
        raise SetupError(
            "vLLM packs tensors in another way since 0.35, and a trainer does not say which it "
            "uses: start the gateway with --trainer-vllm-version"
        )
    return layout


def _whole(sizes: Sequence[int], limit: int) -> Layout:
    """A layout of whole tensors: a broadcast ends with the one that takes it past `limit`."""
    *offsets, total = accumulate(sizes, initial=0)
    broadcasts, start = [], 0
    for end in accumulate(sizes):
        if end - start > limit or start < end == total:
            broadcasts.append(range(start, end))
            start = end
    return Layout(offsets, broadcasts)


def _aligned(sizes: Sequence[int], limit: int) -> Layout:
    """A layout of aligned tensors, cut at multiples of `limit`. No broadcast ends in padding."""
    *offsets, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    broadcasts, limit = [], limit - limit % _ALIGNMENT
    for start in range(0, total, limit):
        last = bisect_left(offsets, min(start + limit, total)) - 1
        broadcasts.append(range(start, min(offsets[last] + sizes[last], start + limit)))
    return Layout(offsets, broadcasts)
