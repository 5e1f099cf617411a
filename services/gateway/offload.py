"""Runs work in a thread, so that a large request does not block the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

# Work on more input than this takes seconds and hundreds of MiB. It gets one thread, so that such
# requests wait for each other and leave the default threads and the memory to the rest.
LARGE_BYTES = 2**20
# Work between the two sizes may still take 400 MiB, and there are up to 32 default threads.
MEDIUM_BYTES = 2**16

_Result = TypeVar("_Result")
_large_work = ThreadPoolExecutor(1, "large-request")
_medium_work = ThreadPoolExecutor(2, "medium-request")


async def offload(work: Callable[[], _Result], size: int) -> _Result:
    """Runs `work`, whose input has `size` bytes, in a thread.

    A thread helps only if no single C call in `work` keeps the GIL for long.
    """
    executor = _large_work if size > LARGE_BYTES else _medium_work if size > MEDIUM_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(executor, work)
