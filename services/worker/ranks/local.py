"""The rank in this process: its shard of the model, and the port that moves its KV."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from baton.engine.config import EngineConfig
from baton.engine.execution.loading import read_spec
from baton.engine.execution.pending import PendingStep
from baton.engine.execution.startup import load_model
from baton.engine.pooling.startup import load_encoder
from baton.kv_transfer.disk.files import root_in
from baton.kv_transfer.disk.port import DiskPort
from baton.kv_transfer.pool import Pool
from baton.kv_transfer.port import Port
from baton.models.encoder_spec import EncoderSpec
from baton.models.loading.hub import Checkpoint
from baton.models.parallel import Shard
from baton.proto.disk import DiskCommand, Restore
from baton.proto.media import RunTower, is_media_transfer
from baton.proto.ranks import Command, Event, Expect, RankEndpoints
from baton.proto.steps import Moves, Steering, StepPlan
from baton.proto.weights import WeightsJob
from baton.services.common.cores import CoreShare
from baton.services.common.settings import split_list
from baton.services.common.shared_weights.stores import worker_store
from baton.services.worker.ranks.collectives import join_ranks
from baton.services.worker.ranks.media_port import MediaPort, open_data_socket
from baton.services.worker.ranks.setup import RankSetup
from baton.services.worker.ranks.world import World
from baton.services.worker.weights.rank import RankWeights
from baton.services.worker.weights.sleep import SleepStore, sleepable


class LocalRank:
    """Loads this rank's shard, opens its data socket, and executes commands in order."""

    def __init__(
        self, setup: RankSetup, world: World | None, notify: Callable[[Event], None]
    ) -> None:
        sleeps, cluster = setup.engine.enable_sleep_mode, setup.cluster
        settings = sleepable(setup.settings) if sleeps else setup.settings
        if nics := split_list(settings.nics):
            os.environ["UCX_NET_DEVICES"] = nics[setup.placement.local_rank % len(nics)]
        host = setup.advertised_host
        port = settings.port and settings.port + 1 + setup.rank
        socket, options = open_data_socket(cluster, settings, host, port)
        store = SleepStore() if sleeps else worker_store()
        self.model = load_model(*_open_rank(setup, world), store)
        weights = RankWeights(self.model.reloader, setup.engine, cluster.hf_overrides, setup.rank)
        self._run_weights_job = partial(weights.execute, notify=notify)
        rank = self.model.runner.rank
        self.core_share = CoreShare.of_process(torch.get_num_threads())
        pool = Pool(rank.cache, rank.kernels)
        self.port = Port(pool, socket, options, setup.rank, notify)
        if folder := settings.disk_cache_dir:
            hosted = self.model.runner.host_cache.tensors
            self._disk = DiskPort(pool, hosted, root_in(folder), setup.rank, notify)
        self._media: MediaPort | None = None
        if towers := self.model.runner.towers:
            port = settings.media_port and settings.media_port + setup.rank
            opened = open_data_socket(cluster, settings, host, port)
            self._media = MediaPort(towers, *opened, setup.rank, notify)
        self.endpoints = RankEndpoints(
            self.port.endpoint, self._media.endpoint if self._media else None
        )

    def launch(self, plan: StepPlan) -> PendingStep:
        if self.core_share is None:
            return self.model.runner.launch(plan)
        prompts = sum(span.is_prompt for span in plan.spans)
        with self._idle_cores(self.core_share, prompts):  # on a CPU, a launch runs the step
            return self.model.runner.launch(plan)

    @contextmanager
    def _idle_cores(self, share: CoreShare, prompts: int = 0) -> Iterator[None]:
        with share.step(prompts) as threads:
            if threads != torch.get_num_threads():
                torch.set_num_threads(threads)
            yield

    def execute(self, command: Command) -> None:
        runner = self.model.runner
        if isinstance(command, StepPlan):
            runner.launch(command)
        elif isinstance(command, Steering):
            runner.steer(command)
        elif isinstance(command, Moves):
            runner.move(command)
        elif isinstance(command, WeightsJob):
            self._run_weights_job(command)
        elif isinstance(command, RunTower):
            with self._idle_cores(self.core_share) if self.core_share else nullcontext():
                runner.run_tower(command)
        elif isinstance(command, DiskCommand):
            if isinstance(command, Restore):
                runner.host_cache.wait()
            self._disk.execute(command)
        elif self._media and is_media_transfer(command.job):
            self._media.port.execute(command)
        else:
            if isinstance(command, Expect):
                runner.host_cache.wait()
            self.port.execute(command)


class PoolingRank:
    """Loads this rank's shard of an encoder. It has no state to move, and so no data socket."""

    def __init__(self, setup: RankSetup, world: World | None) -> None:
        checkpoint, config, shard = _open_rank(setup, world)
        spec = read_spec(checkpoint, config)
        assert isinstance(spec, EncoderSpec)
        self.model = load_encoder(checkpoint, spec, config, shard, worker_store())


def finish_loading(
    world: World, fingerprint: str, endpoints: RankEndpoints | None
) -> list[RankEndpoints | None]:
    """Waits until all ranks have loaded the same model, and returns their endpoints."""
    world.agree({"the fingerprint of the weights": fingerprint})
    world.start_serving()
    return world.gather(endpoints, RankEndpoints | None)


def _open_rank(setup: RankSetup, world: World | None) -> tuple[Checkpoint, EngineConfig, Shard]:
    checkpoint = setup.fetch()
    config, shard = join_ranks(setup, world) if world else (setup.engine, Shard())
    return checkpoint, config, shard
