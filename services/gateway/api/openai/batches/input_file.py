"""Reads a batch's input from Redis, a little at a time and off the event loop."""

import asyncio
import io
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from baton.services.gateway.api.openai.batches.lines import Line, read_lines, without_repeats
from baton.services.gateway.errors import ApiError
from baton.services.gateway.storage.batches import BatchError, Lease
from baton.services.gateway.storage.files import CHUNK_BYTES

MAX_REQUESTS = 50_000  # as at OpenAI
MAX_ERRORS = 20
_GROUP_LINES = 256
_CHUNK_SECONDS = 10

# One thread, so that batches together take no more of the interpreter than one large request.
_reading = ThreadPoolExecutor(1, "batch-input")


class _Chunks(io.RawIOBase):
    """The input as a file, for a thread. Each chunk is fetched on the event loop."""

    def __init__(self, lease: Lease) -> None:
        self._lease, self._loop = lease, asyncio.get_running_loop()
        self._index, self._rest = 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            fetch = self._lease.input_chunk(self._index)
            try:
                chunk = asyncio.run_coroutine_threadsafe(fetch, self._loop).result(_CHUNK_SECONDS)
            except TimeoutError:
                raise ApiError(503, "The gateway is too busy to read the batch.") from None
            self._index, self._rest = self._index + 1, memoryview(chunk)
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


async def input_lines(
    lease: Lease, adjust: Callable[[Iterator[Line]], Iterator[Line]] = iter
) -> AsyncIterator[tuple[int, Line]]:
    """Each line that is not blank, with its position among those. Raises ValueError or ApiError."""
    raw = io.BufferedReader(_Chunks(lease))
    # Some editors and programs leave a blank line after each.
    lines = enumerate(adjust(read_lines(raw, most_lines=2 * MAX_REQUESTS + 1)))

    def next_group() -> list[tuple[int, Line]]:
        group, size = [], 0
        for each in lines:
            group.append(each)
            if (size := size + each[1].size) > CHUNK_BYTES or len(group) == _GROUP_LINES:
                break
        return group

    while group := await asyncio.get_running_loop().run_in_executor(_reading, next_group):
        for each in group:
            yield each


async def validate(lease: Lease) -> tuple[int, list[BatchError]]:
    """The number of requests in the input, and the first reasons why it cannot run."""
    total, errors, endpoint = 0, [], lease.info.endpoint
    try:
        async for _, line in input_lines(lease, without_repeats):
            if (total := total + 1) > MAX_REQUESTS:
                raise ValueError(f"has more than {MAX_REQUESTS} requests")
            if line.request is None:
                errors.append(BatchError("invalid_request", line.problem[:500], line.number))
            elif line.request.url != endpoint:
                problem = f"`url` must be the batch's endpoint, {endpoint}"
                errors.append(BatchError("url_mismatch", problem, line.number))
            if len(errors) == MAX_ERRORS:
                break
    except ValueError as error:
        errors.append(BatchError("invalid_file", f"The file {error}."))
    if not (total or errors):
        errors.append(BatchError("empty_file", "The file has no request."))
    return total, errors
