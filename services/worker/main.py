"""Starts a worker. All workers of a model run the same engine, except for encode workers."""

import contextlib
import gc
import logging
import os
import secrets
import signal
import sys
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

from baton import __version__
from baton.engine.config import EngineConfig
from baton.models.families.encoders import encoder_family
from baton.models.loading.config_files import read_config
from baton.models.loading.hub import Checkpoint, fetch_checkpoint
from baton.proto.codec import PROTOCOL_VERSION
from baton.proto.control import Drain, Role, WorkerRole
from baton.proto.directory import WorkerInfo
from baton.proto.errors import SetupError
from baton.proto.secret import GuardedSocket
from baton.proto.world import DrainAll
from baton.services.common.hosts import HostSettings
from baton.services.common.logs import flush_log
from baton.services.common.settings import ClusterSettings, WorkerSettings
from baton.services.worker.addresses import advertised_host, listen
from baton.services.worker.control import EngineMessage, control_socket
from baton.services.worker.deadline import DrainDeadline
from baton.services.worker.health import CPU_PRODUCTS_A_SECOND, Health
from baton.services.worker.ranks.placement import place
from baton.services.worker.ranks.setup import RankSetup
from baton.services.worker.ranks.start import open_world
from baton.services.worker.ranks.world import World

if TYPE_CHECKING:
    from baton.engine.media.tower_runner import TowerRunner
    from baton.services.worker.network import Network
    from baton.services.worker.probe_server import ProbeServer

# The longest that another thread waits for the GIL while the engine thread runs Python.
_THREAD_SWITCH_SECONDS = 0.0005

_log = logging.getLogger(__name__)


class _Listening(NamedTuple):
    host: str  # as others know it
    socket: GuardedSocket
    address: str
    probes: "ProbeServer | None"


class _Loop(Protocol):
    def submit(self, message: EngineMessage, /) -> None: ...

    def run(self) -> None: ...


def run_worker(
    model: str,
    role: WorkerRole,
    cluster: ClusterSettings,
    settings: WorkerSettings,
    engine: EngineConfig,
    hosts: HostSettings,
) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _stop)
    if role == "encode" and engine.world_size > 1:
        raise SetupError("an encode worker has one rank: start more of them instead")
    lazy_tower = role == "decode" or (engine.lazy_tower and role != "encode")
    engine, placement = replace(engine, lazy_tower=lazy_tower), place(hosts, engine.world_size)
    host = settings.advertise_host or advertised_host(settings.host, cluster.redis_url)
    run_rank(RankSetup(model, role, cluster, settings, engine, host, placement))


def run_rank(setup: RankSetup, parent: Connection | None = None) -> None:
    """The life of any process of a worker. `parent` is its pipe, if another rank has started it."""
    listening = None if setup.rank else _listen(setup)
    # Hosts meet before they download weights, so that a mistake shows at once.
    checkpoint = setup.fetch(weights=setup.placement.is_one_tree)
    setup = replace(setup, cluster=replace(setup.cluster, revision=checkpoint.commit))
    if setup.placement.size == 1:
        _run(checkpoint, setup, None, listening)
        flush_log()
        os._exit(0)  # a normal exit would abort if a thread that moves KV is inside torch
    setup, world = open_world(setup, checkpoint, parent)
    with world:
        world.meet()
        _run(checkpoint, setup, world, listening)


def _listen(setup: RankSetup) -> _Listening:
    settings, socket = setup.settings, control_socket(setup.cluster.secret())
    address = listen(socket, settings.host, settings.port, setup.advertised_host)
    probes = None
    if settings.probe_port is not None:
        from baton.services.worker.probe_server import ProbeServer

        probes = ProbeServer(settings.host, settings.probe_port, setup.model)
    return _Listening(setup.advertised_host, socket, address, probes)


def _run(
    checkpoint: Checkpoint, setup: RankSetup, world: World | None, listening: _Listening | None
) -> None:
    """Each branch imports torch, which is slow, so the quick checks come before this."""
    pools = bool(encoder_family(read_config(checkpoint.folder)))
    if listening is None:
        from baton.services.worker.ranks.follower import follow

        assert world
        follow(setup, world, pools)
    elif setup.role == "encode":
        _run_encoder(checkpoint, setup.cluster, setup.settings, setup.engine, listening)
    elif pools:
        _run_pooling(checkpoint, setup.role, setup, world, listening)
    else:
        _run_engine(checkpoint, setup.role, setup, world, listening)


def _run_engine(
    checkpoint: Checkpoint, role: Role, setup: RankSetup, world: World | None, listening: _Listening
) -> None:
    cluster, settings, engine = setup.cluster, setup.settings, setup.engine
    model, tokenizer = checkpoint.name, checkpoint
    if cluster.tokenizer not in (None, model):
        tokenizer = fetch_checkpoint(str(cluster.tokenizer), weights=False)

    from baton.engine.engine import Engine
    from baton.engine.guidance.factory import GuideFactory
    from baton.engine.trials import time_trials
    from baton.services.worker.disk.tier import open_folder
    from baton.services.worker.lockstep import Lockstep
    from baton.services.worker.network import Network
    from baton.services.worker.profiler import Profiler
    from baton.services.worker.ranks.group import RankGroup
    from baton.services.worker.worker import InboxItem, Prepared, Worker

    inbox: SimpleQueue[InboxItem] = SimpleQueue()
    disk_folder = open_folder(setup)
    ranks = RankGroup(setup, world, inbox.put)
    heads, towers = ranks.model.runner.heads, ranks.model.runner.towers
    layout = ranks.model.runner.rank.plan.cache
    info = _describe(
        checkpoint,
        role,
        listening,
        towers,
        tp=engine.tensor_parallel_size,
        pp=engine.pipeline_parallel_size,
        fingerprint=ranks.model.fingerprint,
        vocab_size=ranks.model.spec.vocab_size,
        max_model_len=ranks.model.context,
        block_size=engine.block_size,
        features=ranks.model.runner.features,
        drops_old_state=not layout.keeps_every_token(ranks.model.context),
        weights=ranks.model.weights,
        kv_addresses=tuple(endpoint.address for endpoint in ranks.endpoints),
        tasks=heads.tasks,
        task_refusals=heads.refusals,
        takes_marks=True,
    )
    network = Network(listening.socket, info, cluster, inbox.put)
    # On a CPU, a large model's first prompt may take longer than the least stall.
    is_cpu = ranks.model.runner.rank.device.type == "cpu"
    health = Health(
        info.id,
        role,
        ranks.model.budget.tokens,
        cluster.drain_timeout,
        ranks.model.rows,
        CPU_PRODUCTS_A_SECOND / max(ranks.model.spec.active_parameter_count, 1) if is_cpu else 0,
    )
    guides = GuideFactory(tokenizer.folder, ranks.model.spec, engine.trust_remote_code)
    lockstep = None
    if world and ranks.model.runner.rank.exchange:
        lockstep = Lockstep(ranks, ranks.model.runner, world, lambda: inbox.put(Prepared()))
    executor = lockstep or ranks
    trials = time_trials(ranks.model, engine, executor)
    worker = Worker(
        health,
        Engine(ranks.model, engine, executor, guides, trials),
        ranks,
        network,
        inbox,
        profiler=Profiler(settings.profile_dir, info.id),
        max_waiting=settings.max_waiting,
        peer_timeout=cluster.peer_timeout,
        when_idle=lockstep.keep_up if lockstep else None,
        disk_folder=disk_folder,
    )
    if towers:
        towers.tower.on_progress = health.note_progress
    _serve(worker, info, health, network, listening, cluster.drain_timeout, world, engine.ranks)
    if lockstep:
        lockstep.leave()


def _run_pooling(
    checkpoint: Checkpoint, role: Role, setup: RankSetup, world: World | None, listening: _Listening
) -> None:
    """Serves a model such as BERT."""
    from baton.engine.pooling.engine import PoolingEngine
    from baton.services.worker.network import Network
    from baton.services.worker.pooling import PoolingWorker
    from baton.services.worker.profiler import Profiler
    from baton.services.worker.ranks.group import PoolingRanks

    cluster, settings, engine = setup.cluster, setup.settings, setup.engine
    inbox, ranks = SimpleQueue[object](), PoolingRanks(setup, world)
    model = ranks.model
    info = _describe(
        checkpoint,
        role,
        listening,
        None,
        tp=engine.tensor_parallel_size,
        fingerprint=model.fingerprint,
        vocab_size=model.spec.vocab_size,
        max_model_len=model.context,
        block_size=engine.block_size,
        weights=model.weights,
        tasks=model.runner.heads.tasks,
        packs_inputs=True,
    )
    network = Network(listening.socket, info, cluster, inbox.put)
    health = Health(info.id, role, max(model.step_tokens, model.context), cluster.drain_timeout)
    worker = PoolingWorker(
        health,
        PoolingEngine(model, ranks),
        network,
        inbox,
        profiler=Profiler(settings.profile_dir, info.id),
        max_waiting=settings.max_waiting,
    )
    _serve(worker, info, health, network, listening, cluster.drain_timeout, world, engine.ranks)


def _run_encoder(
    checkpoint: Checkpoint,
    cluster: ClusterSettings,
    settings: WorkerSettings,
    engine: EngineConfig,
    listening: _Listening,
) -> None:
    from baton.engine.execution.device import take_device
    from baton.engine.execution.loading import load_towers, read_spec
    from baton.services.worker.encoder import Encoder
    from baton.services.worker.network import Network
    from baton.services.worker.ranks.media_port import MediaPort, open_data_socket

    spec, inbox = read_spec(checkpoint, engine), SimpleQueue[object]()
    towers = load_towers(checkpoint, spec, engine, take_device(engine, 0))
    opened = open_data_socket(cluster, settings, listening.host, settings.media_port)
    port = MediaPort(towers, *opened, 0, inbox.put)
    # It has no KV. It names no weights either, since only workers with its `tower` use it.
    no_kv = {"fingerprint": "", "max_model_len": 0, "block_size": engine.block_size, "tasks": ()}
    info = _describe(checkpoint, "encode", listening, towers, vocab_size=spec.vocab_size, **no_kv)
    network = Network(listening.socket, info, cluster, inbox.put)
    health = Health(info.id, "encode", 0, cluster.drain_timeout)
    towers.tower.on_progress = health.note_progress
    encoder = Encoder(health, towers, port, network, inbox)
    _serve(encoder, info, health, network, listening, cluster.drain_timeout)


def _describe(
    checkpoint: Checkpoint,
    role: WorkerRole,
    listening: _Listening,
    towers: "TowerRunner | None",
    **facts: Any,
) -> WorkerInfo:
    return WorkerInfo(
        id=f"{role}-{secrets.token_hex(4)}",
        role=role,
        address=listening.address,
        pid=os.getpid(),
        protocol=PROTOCOL_VERSION,
        model=checkpoint.name,
        config_digest=checkpoint.config_digest,
        version=__version__,
        started=time.time(),
        modalities=towers.spec.modalities if towers else (),
        tower=towers.fingerprint if towers else "",
        **facts,
    )


def _serve(
    loop: _Loop,
    info: WorkerInfo,
    health: Health,
    network: "Network",
    listening: _Listening,
    drain_timeout: float,
    world: World | None = None,
    replica_ranks: int = 1,
) -> None:
    """Joins the fleet, and runs `loop` until the worker has drained or is told to stop."""
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # or each full collection would walk all of torch, and hold up a step

    def drain_other_replicas() -> None:
        if world:
            for rank in set(range(0, world.placement.size, replica_ranks)) - {world.rank}:
                world.send(rank, DrainAll())

    deadline = DrainDeadline(drain_timeout, drain_other_replicas)

    def submit(message: EngineMessage) -> None:
        if isinstance(message, Drain):
            deadline.start()
        loop.submit(message)

    if world:
        world.handle(DrainAll, lambda _: submit(Drain(info.id)))
    network.start(submit, health)
    if listening.probes:
        listening.probes.watch(info, health.status)
    _log.info("worker %s is ready at %s", info.id, info.address)

    def drain(*_: object) -> None:
        signal.signal(signal.SIGTERM, _stop)
        loop.submit(Drain(info.id))

    with contextlib.suppress(SystemExit):
        signal.signal(signal.SIGTERM, drain)
        loop.run()
    network.stop()
    if world and not health.drained:  # it was told to stop, so it waits for no other replica
        _stop()


def _stop(*_: object) -> NoReturn:
    sys.exit(0)
