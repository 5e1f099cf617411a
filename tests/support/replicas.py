"""A worker's replicas as threads of this process, with real engines and real Gloo groups."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from queue import SimpleQueue

import torch
import torch.distributed as dist

from baton.engine.config import EngineConfig
from baton.engine.engine import Engine
from baton.engine.execution.startup import load_model
from baton.models.loading.hub import fetch_checkpoint
from baton.models.parallel import Shard
from baton.services.worker.lockstep import Lockstep
from tests.engine.support import Late

SMALL = {"device": "cpu", "dtype": "float32", "speculate": "off", "threads": 1, "num_blocks": 200}
SMALL |= {"max_num_batched_tokens": 48, "max_num_seqs": 8, "max_model_len": 128}


class Messenger:
    """One rank's end. As in a worker, messages are handled one at a time and in order."""

    def __init__(self, handlers, mail, rank):
        self._handlers, self._mail, self._rank = handlers, mail, rank

    def send(self, rank, message):
        self._mail.submit(self._handlers[rank, type(message)], message)

    def handle(self, kind, handler):
        self._handlers[self._rank, kind] = handler


class Ranks:
    """A replica's executor. It records its plans, and its host runs ahead as on a GPU."""

    def __init__(self, runners, threads):
        self.runners, self._threads, self.plans = runners, threads, []

    def launch(self, plan):
        self.plans.append(plan)
        return Late(self._on_all("launch", plan))

    def steer(self, steering):
        self._on_all("steer", steering)

    def run_tower(self, command):
        self._on_all("run_tower", command)

    def _on_all(self, method, command):
        first, *others = (getattr(runner, method) for runner in self.runners)
        following = [self._threads.submit(call, command) for call in others]
        result = first(command)
        for each in following:
            each.result()
        return result


class Replicas:
    def __init__(self, model, replicas, tp=1, **settings):
        sizes = {"data_parallel_size": replicas, "tensor_parallel_size": tp}
        self._config = EngineConfig(**SMALL | sizes | settings, enable_expert_parallel=True)
        self._checkpoint, self._store = fetch_checkpoint(str(model), weights=True), dist.HashStore()
        self._threads, mail = ThreadPoolExecutor(replicas * tp), ThreadPoolExecutor(1)
        loaded = list(self._threads.map(self._load, range(replicas * tp)))
        self.runners, handlers = [each.runner for each in loaded], {}
        self.ranks, self.locksteps, self.engines = [], [], []
        self._wakes = [SimpleQueue() for _ in range(replicas)]
        for wakes, first in zip(self._wakes, range(0, replicas * tp, tp), strict=True):
            ranks = Ranks(self.runners[first : first + tp], self._threads)
            world = Messenger(handlers, mail, first)
            lockstep = Lockstep(ranks, ranks.runners[0], world, lambda q=wakes: q.put(None))
            self.ranks.append(ranks)
            self.locksteps.append(lockstep)
            self.engines.append(Engine(loaded[first], self._config, lockstep))

    def _load(self, process):
        def group(name, rank, size):
            store = dist.PrefixStore(name, self._store)
            gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=20))
            made = dist.ProcessGroup(store, rank, size)  # `new_group` knows one rank a process
            made._register_backend(torch.device("cpu"), made.BackendType.GLOO, gloo)
            return made

        config = self._config
        shard = Shard.of_process(process, config.ranks, 1, config.data_parallel_size)
        own = group(f"replica {shard.replica}", shard.rank, shard.size)
        world = group("world", process, config.world_size)
        shard = replace(shard, group=own, replica_group=own, world=world)
        return load_model(self._checkpoint, config, shard)

    def run(self, *works):
        """Calls each function with its replica's engine, at once. Returns their results."""
        working, lock = [len(works)], threading.Lock()

        def serve(work, engine, lockstep, wakes):
            try:
                return work(engine)
            finally:
                with lock:
                    working[0] -= 1
                for each in self._wakes:
                    each.put(None)
                with contextlib.suppress(RuntimeError):  # of Gloo, if another replica has failed
                    while working[0]:
                        lockstep.keep_up()
                        wakes.get(timeout=60)

        return list(self._threads.map(serve, works, self.engines, self.locksteps, self._wakes))
