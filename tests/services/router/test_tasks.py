"""The router sends a worker only the tasks that it has published."""

import msgspec
import pytest

from baton.proto.directory import WorkerInfo
from baton.services.router import ServingError
from tests.services.router.support import eventually, worker_info

pytestmark = pytest.mark.anyio


async def test_each_task_goes_only_to_workers_that_have_it(stage):
    writer = await stage.add("w", "both", tasks=("generate",))
    embedder = await stage.add("e", "prefill", tasks=("embed", "a task of a later release"))
    for seed in range(3):
        await stage.generate([seed] * 2000)
        await stage.generate([seed] * 2000, max_tokens=1, embed=True)
    for worker, task in ((writer, "generate"), (embedder, "embed")):
        jobs = [await worker.next_request() for _ in range(3)]
        assert [(job.params.task, job.source) for job in jobs] == [(task, None)] * 3


async def test_a_task_that_no_worker_has_is_refused_with_the_reason(stage):
    worker = await stage.add("e", "both", tasks=("embed",), task_refusals={"generate": "no head"})
    with pytest.raises(ServingError, match="no available worker can generate: no head") as refusal:
        await stage.generate()
    assert (refusal.value.kind, worker.requests) == ("invalid", [])


async def test_a_task_whose_workers_are_down_is_unavailable_not_invalid(stage):
    await stage.add("e", "both", tasks=("embed",))
    writer = await stage.add("w", "both", tasks=("generate",))
    writer.state = "stalled"
    await eventually(lambda: stage.states()["w"], "stalled")
    with pytest.raises(ServingError, match="no available worker can generate") as refusal:
        await stage.generate()
    assert refusal.value.kind == "unavailable"


def test_a_worker_that_publishes_no_tasks_has_both():
    entry = msgspec.structs.asdict(worker_info("old", tasks=()))
    del entry["tasks"], entry["task_refusals"]
    assert msgspec.convert(entry, WorkerInfo).tasks == ("generate", "embed")
