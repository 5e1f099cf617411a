"""An encoder's worker ends every job exactly once, however it ends."""

from queue import SimpleQueue
from types import SimpleNamespace

from baton.proto.control import Cancel, Generate
from baton.proto.sampling import SamplingParams
from baton.services.worker.health import Health
from baton.services.worker.pooling import PoolingWorker
from baton.services.worker.profiler import Profiler
from tests.engine.pooling.test_engine import make_engine
from tests.support.encoders import save_encoder


def job(number, embed=True, **fields):
    params = SamplingParams(max_tokens=1, embed=embed)
    return Generate(job=number, prompt=[5] * 150, params=params, **fields)


def test_full_queues_deadlines_cancellations_and_wrong_tasks(tmp_path):
    health, answered, ended = Health("w", "both", 192, drain_timeout=0), [], []

    def report(message):
        answered.extend(output.job for output in message.outputs)
        ended.extend((each.job, each.error) for each in message.ended)
        if len(ended) >= 6:
            health.drain()

    options = {"profiler": Profiler(None, "w"), "max_waiting": 3}
    engine, network = make_engine(save_encoder(tmp_path)), SimpleNamespace(report=report)
    worker = PoolingWorker(health, engine, network, SimpleQueue(), **options)
    jobs = [job(0, embed=False), job(1), job(2, max_queue_seconds=0), job(3), job(4)]
    for message in (*jobs, job(5, admitted=True), Cancel(3), Cancel(3)):
        worker.submit(message)
    health.updated = 0  # so that deadlines are checked after the first step
    worker.run()
    assert sorted(ended) == list(enumerate(["invalid", None, "busy", "lost", "busy", None]))
    assert (answered, engine.packs) == ([1, 5], {})
