"""The rank in this process: its shard of the model, and the port that moves its KV."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta

import torch
import torch.distributed as dist

from baton.engine.config import EngineConfig
from baton.engine.execution.device import choose_device
from baton.engine.execution.loading import read_spec
from baton.engine.execution.pending import PendingStep
from baton.engine.execution.startup import load_model
from baton.engine.pooling.startup import load_encoder
from baton.kv_transfer.pool import Pool
from baton.kv_transfer.port import Port
from baton.models.encoder_spec import EncoderSpec
from baton.models.loading.hub import Checkpoint, fetch_checkpoint
from baton.models.loading.overrides import overridden
from baton.models.parallel import Shard
from baton.proto.media import RunTower, is_media_transfer
from baton.proto.ranks import Command, Event, Expect, RankEndpoints
from baton.proto.steps import Moves, Steering, StepPlan
from baton.services.common.cores import CoreShare
from baton.services.common.settings import ClusterSettings, WorkerSettings, split_list
from baton.services.common.shared_weights.stores import worker_store
from baton.services.worker.ranks.media_port import MediaPort, open_data_socket

# Long, because ranks load at different speeds. A dead rank is noticed at once, by its closed pipe.
COLLECTIVE_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class RankSetup:
    """All that a rank needs to start. A follower gets it through its pipe."""

    model: str
    cluster: ClusterSettings
    settings: WorkerSettings
    engine: EngineConfig
    advertised_host: str
    rank: int = 0
    rendezvous: str = ""  # a file through which the ranks find each other
    pools: bool = False  # True if the model is an encoder, which a `PoolingRank` runs

    def remove_rendezvous(self) -> None:
        """Call this only when the worker ends: NCCL reads the file at each group's first use."""
        if self.rendezvous:
            shutil.rmtree(os.path.dirname(self.rendezvous), ignore_errors=True)


class LocalRank:
    """Loads this rank's shard, opens its data socket, and executes commands in order."""

    def __init__(self, setup: RankSetup, notify: Callable[[Event], None]) -> None:
        settings, cluster = setup.settings, setup.cluster
        if nics := split_list(settings.nics):
            os.environ["UCX_NET_DEVICES"] = nics[setup.rank % len(nics)]
        host = setup.advertised_host
        port = settings.port and settings.port + 1 + setup.rank
        socket, options = open_data_socket(cluster, settings, host, port)
        self.model = load_model(*_open_rank(setup), worker_store())
        rank = self.model.runner.rank
        self._core_share = CoreShare.of_process(torch.get_num_threads())
        self.port = Port(Pool(rank.cache, rank.kernels), socket, options, setup.rank, notify)
        self._media: MediaPort | None = None
        if towers := self.model.runner.towers:
            port = settings.media_port and settings.media_port + setup.rank
            opened = open_data_socket(cluster, settings, host, port)
            self._media = MediaPort(towers, *opened, setup.rank, notify)
        self.endpoints = RankEndpoints(
            self.port.endpoint, self._media.endpoint if self._media else None
        )

    def launch(self, plan: StepPlan) -> PendingStep:
        if self._core_share is None:
            return self.model.runner.launch(plan)
        with self._idle_cores(self._core_share):  # on a CPU, a launch runs the step
            return self.model.runner.launch(plan)

    @contextmanager
    def _idle_cores(self, share: CoreShare) -> Iterator[None]:
        with share.step() as threads:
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
        elif isinstance(command, RunTower):
            with self._idle_cores(self._core_share) if self._core_share else nullcontext():
                runner.run_tower(command)
        elif self._media and is_media_transfer(command.job):
            self._media.port.execute(command)
        else:
            if isinstance(command, Expect):
                runner.host_cache.wait()
            self.port.execute(command)


class PoolingRank:
    """Loads this rank's shard of an encoder. It has no state to move, and so no data socket."""

    def __init__(self, setup: RankSetup) -> None:
        checkpoint, config, shard = _open_rank(setup)
        spec = read_spec(checkpoint, config)
        assert isinstance(spec, EncoderSpec)
        self.model = load_encoder(checkpoint, spec, config, shard, worker_store())


def _open_rank(setup: RankSetup) -> tuple[Checkpoint, EngineConfig, Shard]:
    real = setup.engine.load_format != "dummy"
    checkpoint = fetch_checkpoint(setup.model, setup.cluster.revision, weights=real)
    checkpoint = overridden(checkpoint, setup.cluster.hf_overrides)
    config, shard = _join_ranks(setup) if setup.engine.ranks > 1 else (setup.engine, Shard())
    return checkpoint, config, shard


def _join_ranks(setup: RankSetup) -> tuple[EngineConfig, Shard]:
    """Joins the process group. Returns this rank's config, with its cores and memory, and shard."""
    config = setup.engine
    devices = [choose_device(config, rank) for rank in range(config.ranks)]
    device = devices[setup.rank]
    own_cards = device.type == "cuda" and len(set(devices)) == config.ranks
    if own_cards:
        torch.cuda.set_device(device)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # all ranks are on this host
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group(
        "nccl" if own_cards else "gloo",  # NCCL refuses ranks that share a card
        init_method=f"file://{setup.rendezvous}",
        rank=setup.rank,
        world_size=config.ranks,
        timeout=COLLECTIVE_TIMEOUT,
    )
    shard = Shard.of_process(setup.rank, config.tensor_parallel_size, config.pipeline_parallel_size)
    if shard.size > 1 and shard.stages > 1:
        group, _ = dist.new_subgroups(shard.size, timeout=COLLECTIVE_TIMEOUT)  # type: ignore[no-untyped-call]
        shard = replace(shard, group=group)
    threads = max((config.threads or torch.get_num_threads()) // config.ranks, 1)
    memory = config.gpu_memory_utilization / devices.count(device)
    return replace(config, threads=threads, gpu_memory_utilization=memory), shard
