"""An engine with a disk tier in this process, where a test can stand in for the disk."""

import time
from queue import Empty, SimpleQueue

from baton.kv_transfer.disk.files import root_in
from baton.kv_transfer.disk.folder import Folder
from baton.kv_transfer.disk.port import DiskPort
from baton.kv_transfer.pool import Pool
from baton.proto.control import Generate
from baton.proto.kv import Endpoint
from baton.services.worker.disk.tier import DiskTier
from baton.services.worker.transfer.local import LocalKv
from tests.engine.support import Answer, make_engine, request

SMALL = {"num_blocks": 128, "max_model_len": 1024, "max_num_seqs": 4}
OPEN_FOLDERS = []


def entries_in(folder):
    return sorted(root_in(folder).glob("??/*"))


class Rig:
    """`prefill_rate` stands for the measured one. By default, reading always beats computing."""

    def __init__(self, model, folder, limit=10**9, prefill_rate=1.0, **settings):
        engine = self.engine = make_engine(model, **SMALL | settings)
        runner, self._events, self.listed = engine.model.runner, SimpleQueue(), {}
        pool = Pool(runner.rank.cache, runner.rank.kernels)
        port = DiskPort(pool, runner.host_cache.tensors, root_in(folder), 0, self._events.put)

        def execute(command):
            engine.move_blocks()
            runner.host_cache.wait()
            port.execute(command)

        layout = tuple(shard.layout for shard in pool.cache.shards)
        local = LocalKv(engine.cache, (Endpoint("", pool.parts),), "", layout, execute)
        self.folder = Folder(str(folder), limit)
        OPEN_FOLDERS.append(self.folder)
        self.folder.publish = self.listed.update
        self.tier = DiskTier(local, engine, self.folder, self._events.put, timeout=60)
        engine.scheduler.prefill_rate.add(prefill_rate, 1)
        engine.scheduler.prefill_rate.add = lambda tokens, seconds: None
        self._answers = []

    def submit(self, prompt, max_tokens=4, **params):
        fields = request(prompt, max_tokens, logprobs=0, **params)
        seq = self.engine.sequence_for(Generate(job=len(self._answers), **fields))
        seq.source = self.tier.source_for(seq)
        self.engine.submit(seq)
        self._answers.append(Answer())
        return seq, self._answers[-1]

    def until(self, condition):
        """Runs a worker's loop."""
        deadline = time.monotonic() + 60
        while True:
            outputs = self.engine.step()
            for output in outputs or ():
                self._answers[output.job].add(output)
            self.tier.advance()
            if condition():
                return
            assert time.monotonic() < deadline
            try:
                while True:
                    self.tier.handle(self._events.get(timeout=0.005 if outputs is None else 0))
            except Empty:
                self.tier.check_deadlines()

    def answer(self, prompt, max_tokens=4, **params):
        _, answer = self.submit(prompt, max_tokens, **params)
        self.until(lambda: not list(self.engine.queues))
        answer.cached = answer.outputs[0].cached_tokens
        return answer

    def settle(self):
        """Waits until all has been written, and no block is held."""
        self.until(lambda: not any(self.engine.cache.num_held))
        self.until(lambda: not (self.tier.is_busy or any(self.engine.cache.num_held)))

    def store(self, prompt, max_tokens=4, **params):
        answer = self.answer(prompt, max_tokens, **params)
        self.settle()
        return answer


def assert_same(answer, expected):
    assert answer.choices == expected.choices
    for got, wanted in zip(answer.logprobs, expected.logprobs, strict=True):
        assert abs(got.value - wanted.value) < 1e-3
