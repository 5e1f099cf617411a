"""Runs `WeightsJob`s on workers."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping

import msgspec

from baton.proto import weights as ops
from baton.proto.control import Ended, Output
from baton.services.common.link import new_job_id
from baton.services.router.errors import ServingError
from baton.services.router.worker_view import WorkerView

CALL_SECONDS = 3600  # long enough for a large model on a slow disk

# Each rank's result, or why the worker has none.
Results = dict[WorkerView, list[str] | ServingError]

_log = logging.getLogger(__name__)


async def first_reply(worker: WorkerView, job: ops.WeightsJob) -> Output | Ended:
    """Submits a job, and returns its first reply.

    The caller must cancel the job afterwards. The link ends it if the worker dies.
    """
    replies: asyncio.Queue[Output | Ended] = asyncio.Queue()
    worker.link.submit(job, replies.put_nowait)
    try:
        return await asyncio.wait_for(replies.get(), CALL_SECONDS)
    except TimeoutError:
        return Ended(job.job, "lost", f"it did not answer within {CALL_SECONDS} s")


def error_of(worker: WorkerView, ended: Ended) -> ServingError:
    kind = "unavailable" if ended.error == "lost" else "invalid"
    return ServingError(kind, f"worker {worker.id}: {ended.message}")  # type: ignore[arg-type]


async def call_each(
    workers: Iterable[WorkerView], operation: Callable[[WorkerView], ops.Operation]
) -> Results:
    """Runs an operation on each worker, all at once, and waits for all."""

    async def call(worker: WorkerView) -> tuple[WorkerView, list[str] | ServingError]:
        job = ops.WeightsJob(new_job_id(), operation(worker))
        try:
            ended = await first_reply(worker, job)
        finally:
            worker.link.cancel(job.job)
        assert isinstance(ended, Ended)
        if not ended.error:
            return worker, msgspec.json.decode(ended.message, type=list[str])
        # A trainer that is inside a collective never reads the response.
        error = error_of(worker, ended)
        _log.warning("%s failed at %s", type(job.operation).__name__, error)
        return worker, error

    return dict(await asyncio.gather(*map(call, workers)))


def succeeded(results: Results) -> dict[WorkerView, list[str]]:
    return {worker: each for worker, each in results.items() if isinstance(each, list)}


def failures(results: Results) -> dict[WorkerView, ServingError]:
    return {worker: each for worker, each in results.items() if isinstance(each, ServingError)}


def required(results: Results) -> Mapping[WorkerView, list[str]]:
    """The results. Raises if there is none, or if a worker that is in service has refused.

    One that has died or stands by does not hold the others up.
    """
    good = succeeded(results)
    for worker, error in sorted(failures(results).items(), key=lambda each: each[1].kind):
        if not good or (error.kind == "invalid" and not worker.standby):
            raise error
    if not good:
        raise ServingError("unavailable", "no worker is available")
    return good
