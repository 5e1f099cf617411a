"""Checks what was asked, fetches the model once, and runs the cluster until told to stop."""

import contextlib
import fcntl
import logging
import os
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from baton.engine.cards import card_bytes
from baton.engine.config import EngineConfig
from baton.engine.memory import file_bytes
from baton.models.loading.config_files import read_config
from baton.models.loading.hub import Checkpoint, fetch_checkpoint
from baton.models.loading.overrides import overridden
from baton.models.task_config import TaskConfig, read_task_config
from baton.proto.control import WorkerRole
from baton.proto.errors import SetupError
from baton.proto.secret import new_secret, secret_in
from baton.services.common.admin_key import new_admin_key
from baton.services.common.cores import CORE_SHARE_VARIABLE, make_core_shares
from baton.services.common.flags import ENV_PREFIX, as_environment, variable
from baton.services.common.heartbeat import HEARTBEAT_VARIABLE
from baton.services.common.keys import load_keys
from baton.services.common.logs import print_without_waiting, share_dropped_lines
from baton.services.common.no_torch import keep_torch_out
from baton.services.common.processes import free_port, python_module
from baton.services.common.settings import ClusterSettings, GatewaySettings
from baton.services.common.shared_weights import setup as terms
from baton.services.directory.store import check_redis
from baton.services.launcher import control, host, local_redis
from baton.services.launcher.greeting import greeting
from baton.services.launcher.plan import (
    WorkerPlan,
    check_determinism,
    check_minimums,
    count_replicas,
    deal_cards,
    enough_gateways,
    pooled_cores,
    share_cards,
    share_cores,
    sharing_groups,
)
from baton.services.launcher.scaler import Room, Scaler
from baton.services.launcher.settings import LaunchSettings
from baton.services.launcher.store_folder import store_folder
from baton.services.launcher.supervisor import Child, EndedEarlyError, Supervisor
from baton.services.launcher.weights import WeightFiles, check_weights_fit, weight_copies
from baton.services.probe import gateway_is_ready

if TYPE_CHECKING:
    from baton.models.spec import ModelSpec

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Layout:
    """Workers that have their cores and cards, but not yet their shares of memory."""

    workers: list[WorkerPlan]
    model_bytes: list[int]  # by worker
    draft_bytes: list[int]
    card_bytes: list[int]
    gateways: int = 1

    def divide(self, groups: Sequence[Sequence[int]]) -> list[WorkerPlan]:
        """Gives the workers their shares of the cards' memory.

        The workers of a group share a model, and each counts an equal part of its holder.
        """
        models = list(self.model_bytes)
        for group in groups:
            for index in group:
                models[index] = (models[index] + terms.CONTEXT_BYTES) // len(group)
        weights = [sum(pair) for pair in zip(models, self.draft_bytes, strict=True)]
        return share_cards(self.workers, weights, self.card_bytes)


def run_cluster(
    model: str,
    cluster: ClusterSettings,
    gateway: GatewaySettings,
    workers: Sequence[WorkerPlan],
    launch: LaunchSettings,
    templates: Mapping[WorkerRole, WorkerPlan],
) -> None:
    """Starts all services, and supervises them until told to stop.

    `templates` has the worker that `baton scale` would add in each role.
    """
    # The quick checks come before any download.
    check_determinism(workers)
    keyed = bool(load_keys(gateway).api)
    store = contextlib.nullcontext() if launch.redis_url else store_folder(gateway)
    gateway = replace(gateway, port=_check_address(gateway))
    if not launch.redis_url:
        check_minimums(workers, gateway)
    is_private = cluster.cluster_secret is None and cluster.cluster_secret_file is None
    if launch.redis_url:
        cluster = replace(cluster, redis_url=launch.redis_url)
        check_redis(cluster.redis_url)
    elif is_private:
        cluster = replace(cluster, cluster_secret=new_secret())  # nobody else is meant to join
    cluster.check_listening(gateway.host)
    checkpoint, task, layout = _prepare(model, cluster, workers, launch)
    gateway = replace(gateway, initial_workers=count_replicas(layout.workers))
    url = _url(gateway)

    with (
        _with_admin_key(gateway, keyed) as gateway,
        store as folder,
        tempfile.TemporaryDirectory(prefix="baton-") as scratch,
        Supervisor(cluster.drain_timeout, failover_seconds=cluster.peer_timeout + 2) as supervisor,
        contextlib.ExitStack() as stack,
    ):
        # Restarts need its files, and systemd's cleaning of old ones spares a locked folder.
        fcntl.flock(os.open(scratch, os.O_RDONLY), fcntl.LOCK_SH)
        cluster = replace(cluster, revision=checkpoint.commit)
        if folder and is_private:
            cluster = replace(cluster, cluster_secret=_lasting_secret(folder))
        own_redis = []
        if not launch.redis_url:
            redis, redis_url = _start_redis(supervisor, cluster, scratch, folder)
            own_redis, cluster = [redis], replace(cluster, redis_url=redis_url)
        groups = sharing_groups(layout.workers)
        holders, backs = _back_children(model, cluster, layout, groups, scratch)
        files = WeightFiles(layout.workers, scratch)
        for child, worker in zip(backs, layout.workers, strict=True):
            child.env |= files.environment(worker)
        fronts = _gateway_children(model, cluster, gateway, layout.gateways, scratch)

        def start(children: Sequence[Child]) -> None:
            for child in children:
                # The model is in the cache by now. Only adapters that come later need the hub.
                if not any(worker.engine.enable_lora for worker in workers):
                    child.env["HF_HUB_OFFLINE"] = "1"
                if child not in holders:  # its workers need only its memory
                    child.heartbeat = Path(scratch, f"{child.name}.heartbeat")
                    child.env[HEARTBEAT_VARIABLE] = str(child.heartbeat)
                supervisor.start(child)

        start(holders + backs + fronts)
        deadline = time.monotonic() + terms.LOAD_SECONDS
        # The kernel picks a gateway for each connection. This many miss one once in millions.
        probes = 1 + 20 * (layout.gateways - 1)

        def ready() -> bool:
            if time.monotonic() > deadline:
                raise SetupError(f"the cluster was not ready after {terms.LOAD_SECONDS} s")
            return all(gateway_is_ready(f"{url}/ready") for _ in range(probes))

        try:
            is_ready = supervisor.wait_until(ready)
        except EndedEarlyError as error:
            if error.status != terms.CANNOT_SHARE:  # with that one, it has said why
                raise
            supervisor.dismiss(holders + backs)
            holders, backs = _back_children(model, cluster, layout, [], scratch)
            start(backs)
            is_ready = supervisor.wait_until(ready)
        if not is_ready:
            return
        for front in fronts:  # once restarted, it must not wait for a worker that is gone
            del front.env[variable("initial_workers")]

        def add_worker(name: str, worker: WorkerPlan) -> Child:
            child = _worker_child(model, cluster, name, worker)
            child.env |= files.environment(worker)
            start([child])
            return child

        running = dict(zip(backs, layout.workers, strict=True))
        minimums = None if launch.redis_url else gateway
        room = Room(templates, len(layout.card_bytes), host.usable_cores(), minimums)
        listener = _listen_for_scale(stack, scratch, gateway)
        scaler = Scaler(listener, supervisor, room, running, add_worker)
        hears = read_config(checkpoint.folder).get("model_type") == "whisper"
        print_without_waiting(greeting(url, model, task, keyed=keyed, hears=hears))
        others = ([child] for child in holders + own_redis)
        supervisor.keep_alive(fronts, running, *others, poll=scaler.poll)


def _listen_for_scale(
    stack: contextlib.ExitStack, scratch: str, gateway: GatewaySettings
) -> socket.socket | None:
    try:
        return stack.enter_context(control.listen(scratch, gateway.host, gateway.port))
    except OSError as error:
        _log.warning("`baton scale` will not work: %s", error)
        return None


@contextlib.contextmanager
def _with_admin_key(gateway: GatewaySettings, keyed: bool) -> Iterator[GatewaySettings]:
    """Makes an admin key for a gateway that has API keys but was given no admin key."""
    with contextlib.ExitStack() as stack:
        if keyed and gateway.admin_key is None:
            try:
                key, path = stack.enter_context(new_admin_key(gateway.host, gateway.port))
            except OSError as error:
                _log.warning("cannot save an admin key, so give --admin-key: %s", error)
            else:
                _log.info("the admin key is in %s", path)
                gateway = replace(gateway, admin_key=key)
        yield gateway


def _back_children(
    model: str, cluster: ClusterSettings, layout: _Layout, groups: list[list[int]], scratch: str
) -> tuple[list[Child], list[Child]]:
    """The children behind the gateways: a holder of weights for each group, and the workers."""
    holders, workers = [], []
    for index, worker in enumerate(plans := layout.divide(groups)):
        number = sum(earlier.role == worker.role for earlier in plans[:index])
        workers.append(_worker_child(model, cluster, f"{worker.role}-{number}", worker))
    for number, group in enumerate(groups):
        name, engine = f"weights-{number}", layout.workers[group[0]].engine
        path = os.path.join(scratch, name)
        setup = terms.HolderSetup(
            model,
            cluster.revision,
            engine,
            len(group),
            path,
            cluster.log_level,
            cluster.hf_overrides,
        )
        words = [*python_module("baton.services.holder.main"), msgspec.json.encode(setup).decode()]
        # These choose among torch's allocators, and only the plain one's memory has IPC handles.
        env = {key: value for key, value in _env().items() if key not in _ALLOCATOR_VARIABLES}
        holders.append(Child(name, words, env))
        for index in group:
            workers[index].needs, workers[index].env[terms.OFFER_VARIABLE] = holders[-1], path
    pooled, cores = pooled_cores(layout.workers, host.usable_cores())
    shares = make_core_shares(Path(scratch, "cores"), len(pooled), cores)
    for index, share in zip(pooled, shares, strict=True):
        workers[index].env[CORE_SHARE_VARIABLE] = share
    return holders, workers


def _worker_child(model: str, cluster: ClusterSettings, name: str, worker: WorkerPlan) -> Child:
    _log.info("%s: %s", name, worker.placement)
    command = [*python_module("baton"), worker.role, model]
    return Child(name, command, _env(cluster, worker.settings, worker.engine))


def _gateway_children(
    model: str, cluster: ClusterSettings, gateway: GatewaySettings, count: int, scratch: str
) -> list[Child]:
    command = [*python_module("baton"), "gateway", model]
    env = _env(cluster, gateway) | share_dropped_lines(Path(scratch, "dropped-log-lines"))
    if count > 1:  # a scrape reaches any one of them, so each must report the sum
        env |= {variable("reuse_port"): "true", "PROMETHEUS_MULTIPROC_DIR": scratch}
    return [Child(f"gateway-{number}", command, env) for number in range(count)]


def _check_address(gateway: GatewaySettings) -> int:
    try:
        return free_port(gateway.host, gateway.port)
    except (OSError, OverflowError) as error:
        where = f"--host {gateway.host} --port {gateway.port}"
        raise SetupError(f"cannot listen on {where}: {error}") from error


def _prepare(
    model: str, cluster: ClusterSettings, asked: Sequence[WorkerPlan], launch: LaunchSettings
) -> tuple[Checkpoint, TaskConfig, _Layout]:
    """Download all that the services will read, weights last, and give each worker its place."""
    cards = card_bytes() if any(worker.engine.device != "cpu" for worker in asked) else []
    workers = deal_cards(share_cores(asked, host.usable_cores()), len(cards))

    _log.info("fetching %s", model)
    checkpoint = fetch_checkpoint(model, cluster.revision, weights=False)
    checkpoint = overridden(checkpoint, cluster.hf_overrides)
    task = read_task_config(checkpoint.folder)
    if task.task != "generate" and not launch.names_layout:  # a decode worker would have no work
        asked = [
            replace(w, role="both") if w.role == "prefill" else w
            for w in asked
            if w.role != "decode"
        ]
        workers = deal_cards(share_cores(asked, host.usable_cores()), len(cards))
    engines = [worker.engine for worker in workers]
    dealt = [card for worker in workers for card in set(worker.engine.cards)]
    # Reading the config takes a second. It refuses an unsupported model before its download.
    wanted = checkpoint.commit or dealt or len(weight_copies(workers)) > 1
    spec = _spec(checkpoint, engines[0]) if wanted else None
    if spec:
        check_weights_fit(checkpoint, spec, workers, cards)
    if cluster.tokenizer:
        fetch_checkpoint(cluster.tokenizer, weights=False)
    real = any(engine.load_format != "dummy" for engine in engines)
    names = {engine.draft_model for engine in engines if engine.speculate != "off"}
    drafts = {name: fetch_checkpoint(name, weights=real) for name in names if name}

    sizes = [spec.weight_bytes(each.dtype, each.quantization) if spec else 0 for each in engines]
    draft_sizes = [_draft_bytes(engine, spec, drafts) for engine in engines]
    for index in (index for index, worker in enumerate(workers) if worker.role == "encode"):
        sizes[index] = draft_sizes[index] = 0  # a tower fits in a worker's working memory
    gateways = launch.gateways or 1
    if spec and task.task == "generate" and not launch.gateways:
        active = spec.active_parameter_count
        gateways = enough_gateways(len(set(dealt)), active, host.usable_cores())
    layout = _Layout(workers, sizes, draft_sizes, cards, gateways)
    layout.divide(sharing_groups(workers))  # refuses weights that do not fit, before their download
    return fetch_checkpoint(model, checkpoint.commit, weights=real), task, layout


def _spec(checkpoint: Checkpoint, engine: EngineConfig) -> "ModelSpec":
    if not engine.trust_remote_code:  # which may import torch
        keep_torch_out()
    from baton.models.registry import load_spec

    return load_spec(checkpoint.folder, engine.model_impl, engine.trust_remote_code)


def _draft_bytes(
    engine: EngineConfig, spec: "ModelSpec | None", drafts: dict[str, Checkpoint]
) -> int:
    """The size of an MTP head, or of a draft's files, since its config may not give its size."""
    if spec and engine.drafts_with_own_head:
        whole = spec.weight_bytes(engine.dtype, engine.quantization)
        return whole * spec.mtp_parameters // spec.parameter_count
    if not engine.drafts_with_weights:
        return 0
    return file_bytes(drafts[str(engine.draft_model)].folder)


def _env(*settings: Any) -> dict[str, str]:
    """A child's settings and no other's. They may be secret, and anyone can read a command line."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(ENV_PREFIX)}
    return inherited | as_environment(*settings) | {"PYTHONUNBUFFERED": "1"}


def _lasting_secret(folder: Path) -> str:
    try:
        return secret_in(folder / "cluster.secret")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot keep a cluster secret in {folder}: {error}") from error


def _start_redis(
    supervisor: Supervisor, cluster: ClusterSettings, scratch: str, folder: Path | None
) -> tuple[Child, str]:
    """Starts a private Redis. Returns its child, and a URL that holds its password."""
    port, config = free_port(), Path(scratch, "redis.conf")
    url = f"redis://:{local_redis.write_config(config)}@127.0.0.1:{port}"
    command = local_redis.redis_command(port, config, folder)
    child = Child("redis", command, _env(), quiet=cluster.log_level != "debug")
    child.heartbeat = Path(scratch, "redis.heartbeat")
    child.saves = folder is not None
    if folder:
        local_redis.resume(supervisor.start(child).process, url, folder)
    else:
        local_redis.wait_until_listening(supervisor.start(child).process, port)
    local_redis.beat_for_redis(url, child.heartbeat)
    return child, url


def _url(gateway: GatewaySettings) -> str:
    name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(gateway.host, gateway.host)
    address = f"[{name}]" if ":" in name else name
    return f"{'https' if gateway.ssl_certfile else 'http'}://{address}:{gateway.port}"
