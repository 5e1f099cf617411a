"""Where a prompt's items fall in a span, and the positions that they give it. No tensors.

With M-RoPE a picture's tokens all start from one position, and add their row or their column to
it. The text after it goes on from the largest of those, so it lags behind its index for good. That
lag follows from the items alone, so any worker can continue a sequence.
"""

from collections.abc import Collection, Sequence

import numpy as np

from baton.engine.media.cache import MediaUse
from baton.proto.media import MEDIA_BLOCK_ROWS, MediaItem, MediaSlice, SpanMedia


def check_items(
    items: Sequence[MediaItem], prompt_length: int, modalities: Collection[str], capacity: int
) -> None:
    """Raises ValueError unless this worker can read the items, and they fit the prompt."""
    end = 0
    for item in items:
        if item.modality not in modalities:
            raise ValueError(f"this worker takes no {item.modality[:40]} input")
        if item.num_rows > capacity:
            raise ValueError(
                f"one {item.modality} takes {item.num_rows} tokens, "
                f"and --mm-cache-tokens is {capacity}"
            )
        is_valid, end = item.start >= end, item.start
        for start, count in item.runs:
            is_valid, end = is_valid and start >= end, start + count
        if item.runs:
            is_valid &= sum(count for _, count in item.runs) == item.num_rows
        if item.grid:
            is_valid &= item.runs == ((item.start, item.grid[0] * item.grid[1]),)
        if not is_valid or item.end > prompt_length:
            raise ValueError("a media item does not fit its prompt")


def rope_shift(items: Sequence[MediaItem]) -> int:
    """What a token after these items adds to its index, to get its position. It is 0 or less."""
    return sum(max(item.grid) - item.num_rows for item in items if item.grid)


def run_around(items: Sequence[MediaItem], position: int) -> range | None:
    """The run of placeholders that a chunk would cut if it ended before `position`, if any."""
    runs = (range(first, first + count) for item in items for first, count in item.runs)
    return next((run for run in runs if run.start < position < run.stop), None)


def span_media(use: MediaUse, start: int, count: int) -> SpanMedia | None:
    """What a step needs for `count` tokens from `start` on. None if they are like any text."""
    slices = []
    for index, entry in use.held.items():
        row = 0
        for first, length in use.items[index].runs:
            low, high = max(first, start), min(first + length, start + count)
            if low < high:
                at = row + low - first
                last = (at + high - low - 1) // MEDIA_BLOCK_ROWS
                blocks = entry.blocks[at // MEDIA_BLOCK_ROWS : last + 1]
                slices.append(MediaSlice(low - start, at, high - low, blocks))
            row += length
    has_own_positions = any(item.grid and item.end > start for item in use.items)
    positions = _positions(use.items, start, count) if has_own_positions else []
    return SpanMedia(slices, positions) if slices or positions else None


def _positions(items: Sequence[MediaItem], start: int, count: int) -> list[list[int]]:
    indices = np.arange(start, start + count)
    positions = np.tile(indices, (3, 1))
    for item in items:
        if item.grid and item.start < start + count:
            inside = (item.start <= indices) & (indices < item.end)
            row = indices[inside] - item.start
            positions[:, inside] += np.stack((0 * row, *np.divmod(row, item.grid[1]))) - row
            positions[:, indices >= item.end] += rope_shift([item])
    lists: list[list[int]] = positions.tolist()
    return lists
