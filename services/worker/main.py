"""Starts a worker. Every role runs the same engine; a role only tells the router what to send."""

import contextlib
import gc
import logging
import os
import secrets
import signal
import sys
import time
from dataclasses import replace
from queue import SimpleQueue
from typing import NoReturn, get_args

from baton import __version__
from baton.engine.config import EngineConfig
from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.overrides import overridden
from baton.proto.codec import PROTOCOL_VERSION
from baton.proto.control import Drain, Role
from baton.proto.directory import WorkerInfo
from baton.proto.sampling import Task
from baton.services.common.logs import flush_log
from baton.services.common.settings import ClusterSettings, WorkerSettings
from baton.services.worker.addresses import advertised_host, listen
from baton.services.worker.control import EngineMessage, control_socket
from baton.services.worker.deadline import DrainDeadline
from baton.services.worker.health import Health

# The longest that another thread waits for the GIL while the engine thread runs Python.
_THREAD_SWITCH_SECONDS = 0.0005

_log = logging.getLogger(__name__)


def run_worker(
    model: str, role: Role, cluster: ClusterSettings, settings: WorkerSettings, engine: EngineConfig
) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _stop)
    host, socket = (
        settings.advertise_host or advertised_host(settings.host, cluster.redis_url),
        control_socket(cluster.secret()),
    )
    address = listen(socket, settings.host, settings.port, host)
    probes = None
    if settings.probe_port is not None:
        from baton.services.worker.probe_server import ProbeServer

        probes = ProbeServer(settings.host, settings.probe_port, model)
    checkpoint = fetch_checkpoint(model, cluster.revision, weights=engine.load_format != "dummy")
    checkpoint = overridden(checkpoint, cluster.hf_overrides)
    tokenizer = checkpoint
    if cluster.tokenizer not in (None, model):
        tokenizer = fetch_checkpoint(str(cluster.tokenizer), weights=False)

    # These import torch, which is slow, so the quick checks come first.
    from baton.engine.engine import Engine
    from baton.engine.guidance.factory import GuideFactory
    from baton.services.worker.network import Network
    from baton.services.worker.profiler import Profiler
    from baton.services.worker.ranks.group import RankGroup
    from baton.services.worker.ranks.local import RankSetup
    from baton.services.worker.worker import InboxItem, Worker

    inbox: SimpleQueue[InboxItem] = SimpleQueue()
    setup = RankSetup(model, replace(cluster, revision=checkpoint.commit), settings, engine, host)
    with RankGroup(setup, inbox.put) as ranks:
        refusals = ranks.model.runner.task_refusals
        info = WorkerInfo(
            id=f"{role}-{secrets.token_hex(4)}",
            role=role,
            address=address,
            pid=os.getpid(),
            tp=engine.tensor_parallel_size,
            pp=engine.pipeline_parallel_size,
            protocol=PROTOCOL_VERSION,
            model=model,
            config_digest=checkpoint.config_digest,
            fingerprint=ranks.model.fingerprint,
            vocab_size=ranks.model.spec.vocab_size,
            max_model_len=ranks.model.context,
            block_size=engine.block_size,
            slides=not ranks.model.runner.rank.plan.cache.keeps_every_token(ranks.model.context),
            version=__version__,
            weights=ranks.model.weights,
            started=time.time(),
            kv_addresses=tuple(endpoint.address for endpoint in ranks.endpoints),
            tasks=tuple(task for task in get_args(Task) if task not in refusals),
            task_refusals=refusals,
        )
        network = Network(socket, info, cluster, inbox.put)
        health = Health(
            info.id,
            role,
            ranks.model.budget.tokens,
            cluster.drain_timeout,
            ranks.model.rows,
        )
        guides = GuideFactory(tokenizer.folder, ranks.model.spec, engine.trust_remote_code)
        worker = Worker(
            health,
            Engine(ranks.model, engine, ranks, guides),
            ranks,
            network,
            inbox,
            profiler=Profiler(settings.profile_dir, info.id),
            max_waiting=settings.max_waiting,
            peer_timeout=cluster.peer_timeout,
        )
        sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
        gc.collect()
        gc.freeze()  # or each full collection would walk all of torch, and hold up a step
        deadline = DrainDeadline(cluster.drain_timeout)

        def submit(message: EngineMessage) -> None:
            if isinstance(message, Drain):
                deadline.start()
            worker.submit(message)

        network.start(submit, health)
        if probes:
            probes.watch(info, health.status)
        _log.info("worker %s is ready at %s", info.id, address)

        def drain(*_: object) -> None:
            signal.signal(signal.SIGTERM, _stop)
            inbox.put(Drain(info.id))

        with contextlib.suppress(SystemExit):
            signal.signal(signal.SIGTERM, drain)
            worker.run()
        network.stop()
    flush_log()
    os._exit(0)  # a normal exit would abort if a thread that moves KV is inside torch


def _stop(*_: object) -> NoReturn:
    sys.exit(0)
