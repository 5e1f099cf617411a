"""Runs batches inside a gateway, behind its live requests."""

import asyncio
import contextlib
import logging
import random
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Self

import msgspec

from baton.proto.sampling import MAX_PRIORITY
from baton.services.gateway.api.openai.batches.input_file import input_lines, validate
from baton.services.gateway.api.openai.batches.lines import Line, prepare_body
from baton.services.gateway.errors import ApiError, as_api_error
from baton.services.gateway.http.errors import error_body
from baton.services.gateway.http.lazy_json import json_pieces
from baton.services.gateway.pipeline import Pipeline
from baton.services.gateway.storage.batches import BatchError, BatchStore, Lease, Outcome, Row
from baton.services.gateway.storage.files import CHUNK_BYTES, DAMAGED, FULL
from baton.services.gateway.tenants import current_tenant

LINES_PER_WORKER, MAX_RUNNING_LINES = 64, 1024  # at once, over all of a gateway's batches
MAX_LEASES = 256
MAX_ANSWER_BYTES = 16 * 2**20
POLL_SECONDS = 2.0
SAVE_SECONDS = 0.5
# A request that loses its workers may be what kills them, so it does not get many tries.
TRIES_ON_WORKERS = 2

_LOST_DATA = BatchError("storage_lost", DAMAGED)
_log = logging.getLogger(__name__)


class _Window:
    """Lets a limited number of lines run, in turn. `size` says how many that is now."""

    def __init__(self, size: Callable[[], int]) -> None:
        self._size, self._running = size, 0
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def enter(self) -> None:
        async with self._turn:
            while self._running >= self._size():
                await _wait(self._freed, SAVE_SECONDS)
            self._running += 1

    def leave(self, _: object) -> None:
        self._running -= 1
        self._freed.set()


class BatchRunner:
    """Takes the lease of each batch that has no runner. An async context manager.

    `workers` gives the number of workers that can serve now.
    """

    def __init__(self, store: BatchStore, pipeline: Pipeline, workers: Callable[[], int]) -> None:
        self.store, self._pipeline = store, pipeline
        self._window = _Window(lambda: min(LINES_PER_WORKER * workers(), MAX_RUNNING_LINES))
        self._running: dict[str, asyncio.Task[None]] = {}
        self._news = asyncio.Event()

    def wake(self) -> None:
        """Looks for a batch at once, and not at the next poll."""
        self._news.set()

    async def __aenter__(self) -> Self:
        self._claiming = asyncio.create_task(self._claim())
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [self._claiming, *self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await self.store.files.aclose()

    async def _claim(self) -> None:
        while True:
            lease = None
            self._running = {name: task for name, task in self._running.items() if not task.done()}
            if len(self._running) < MAX_LEASES:
                with contextlib.suppress(ApiError):  # Redis is unavailable
                    lease = await self.store.claim()
            if lease is None:
                await _wait(self._news, POLL_SECONDS)
                continue
            # A stall has let this gateway's own lease lapse. Its earlier run can no longer save.
            if earlier := self._running.get(lease.id):
                earlier.cancel()
            run = _BatchRun(lease, self._pipeline, self._window)
            self._running[lease.id] = asyncio.create_task(run.run())


class _SaveError(Exception):
    """The run cannot go on. Its `_outcome` says why."""


class _BatchRun:
    """One batch, for as long as this gateway has its lease."""

    def __init__(self, lease: Lease, pipeline: Pipeline, window: _Window) -> None:
        self._lease, self._pipeline, self._window = lease, pipeline, window
        self._unsaved: deque[Row] = deque()
        self._answered: set[int] = set()  # by this run
        self._outcome: Outcome = "ok"

    async def run(self) -> None:
        current_tenant.set(self._lease.info.tenant)
        try:
            await self._run_to_end()
        except asyncio.CancelledError:
            # Another gateway can go on at once, without computing these rows again.
            with contextlib.suppress(ApiError):
                await self._lease.save(self._take_rows(), seconds=0)
            raise
        except ApiError as error:
            _log.warning("%s will go on when its lease has ended: %s", self._lease.id, error)
        except Exception:
            _log.exception("%s failed, and will be tried again", self._lease.id)

    async def _run_to_end(self) -> None:
        lease, errors = self._lease, list[BatchError]()

        async def check_input() -> None:
            total, errors[:] = await validate(lease)
            lease.total = 0 if errors else total

        try:
            if not lease.total:
                await self._saving_during(check_input())
            if not errors:
                await self._save()
                await self._saving_during(self._answer_lines(), while_ok=True)
                if self._outcome != "ok":
                    await self._saving_during(self._give_up_lines())
        except _SaveError:
            if self._outcome == "lost":
                return
            is_full = self._outcome == "full"
            errors = [BatchError("storage_full", FULL) if is_full else _LOST_DATA]
        except ApiError as error:
            if error.status != 404:
                raise
            errors = [_LOST_DATA]
        if errors:
            await lease.finish("failed", errors)
        else:
            await lease.finish("expired" if self._outcome == "expired" else "completed")

    async def _saving_during(self, work: Coroutine[Any, Any, None], while_ok: bool = False) -> None:
        """Runs `work`, and saves its rows. `while_ok` stops it if the batch must end early."""
        task = asyncio.create_task(work)
        try:
            while not task.done() and not (while_ok and self._outcome != "ok"):
                await asyncio.wait([task], timeout=SAVE_SECONDS)
                await self._save()
        finally:
            task.cancel()
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        await self._save()

    async def _save(self) -> None:
        while True:
            self._outcome = await self._lease.save(self._take_rows())
            if self._outcome in ("lost", "full", "damaged"):
                raise _SaveError
            if not self._unsaved:
                return

    def _take_rows(self) -> list[Row]:
        rows, size = [], 0
        while self._unsaved and size < CHUNK_BYTES:
            rows.append(self._unsaved.popleft())
            size += len(rows[-1].data)
        return rows

    def _is_open(self, position: int) -> bool:
        return position not in self._answered and not self._lease.was_answered(position)

    async def _answer_lines(self) -> None:
        tasks: set[asyncio.Task[None]] = set()
        try:
            async for position, line in input_lines(self._lease):
                if self._is_open(position):
                    await self._window.enter()
                    tasks.add(task := asyncio.create_task(self._answer(position, line)))
                    task.add_done_callback(self._window.leave)
                    task.add_done_callback(tasks.discard)
                    await asyncio.sleep(0)  # live requests get a turn between any two lines
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _give_up_lines(self) -> None:
        """Puts each line that has no answer into the error file."""
        message = "The batch ended before this request had an answer."
        failure = ApiError(400, message, code=f"batch_{self._outcome}")
        async for position, line in input_lines(self._lease):
            if self._is_open(position):
                result = line.failed(self._result_id(position), failure)
                self._add(Row(position, msgspec.json.encode(result) + b"\n", is_error=True))

    async def _answer(self, position: int, line: Line) -> None:
        try:
            self._add(Row(position, await self._generate(position, line), is_error=False))
        except Exception as error:
            failure = as_api_error(error)
            if failure.status == 500:
                _log.exception("line %d of %s failed", line.number, self._lease.id)
            result = line.failed(self._result_id(position), failure)
            # OpenAI reports a refused request here, and its clients look here.
            body = error_body(failure)
            result.response = {"status_code": failure.status, "request_id": "", "body": body}
            self._add(Row(position, msgspec.json.encode(result) + b"\n", is_error=True))

    async def _generate(self, position: int, line: Line) -> bytes:
        """The line's row. It waits out full queues and a lack of workers, until it is cancelled."""
        assert line.request is not None
        url, fields = line.request.url, line.request.body | {"priority": MAX_PRIORITY}
        tries = TRIES_ON_WORKERS
        while True:
            run = None
            try:
                run, formatter = await prepare_body(self._pipeline, url, fields, line.size)
                choices = await run.choices()
                break
            except Exception as error:
                status = as_api_error(error).status
                tries -= status == 503 and run is not None
                if status not in (429, 503) or not tries:
                    raise
            await asyncio.sleep(random.uniform(1, 3))

        def render() -> bytes:
            data = bytearray()
            result = line.answered(self._result_id(position), run, formatter.response(choices))
            for piece in json_pieces(result):
                data += piece
                if len(data) > MAX_ANSWER_BYTES:
                    raise ApiError(413, f"An answer may have {MAX_ANSWER_BYTES} bytes at most.")
            return bytes(data + b"\n")

        return await asyncio.to_thread(render)

    def _result_id(self, position: int) -> str:
        return f"batch_req_{self._lease.id[-16:]}{position:08x}"

    def _add(self, row: Row) -> None:
        self._answered.add(row.position)
        self._unsaved.append(row)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    """Waits at most `seconds` for `event`, and clears it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
