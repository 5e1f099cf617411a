"""Checks what was asked, fetches the model once, and runs the cluster until told to stop."""

import json
import logging
import os
import shlex
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import redis

from baton.engine.config import EngineConfig
from baton.models.hub import Checkpoint, fetch_checkpoint
from baton.proto.errors import SetupError
from baton.services.flags import ENV_PREFIX, as_environment
from baton.services.launcher import host, local_redis
from baton.services.launcher.plan import WorkerPlan, share_cards, share_cores
from baton.services.launcher.processes import free_port, python_module
from baton.services.launcher.supervisor import Child, Supervisor
from baton.services.probe import gateway_is_ready
from baton.services.settings import ClusterSettings, GatewaySettings

START_SECONDS = 3600  # long enough for a large model on a slow disk

_log = logging.getLogger(__name__)


def run_cluster(
    model: str,
    cluster: ClusterSettings,
    gateway: GatewaySettings,
    workers: Sequence[WorkerPlan],
    redis_url: str | None,
) -> None:
    # The quick checks come before any download.
    gateway = replace(gateway, port=_check_address(gateway), initial_workers=len(workers))
    if redis_url:
        _check_redis(redis_url)
    checkpoint, workers = _prepare(model, cluster.revision, gateway.tokenizer, workers)

    with Supervisor() as supervisor:
        redis_url = redis_url or _start_redis(supervisor, cluster)
        cluster = replace(cluster, redis_url=redis_url, revision=checkpoint.commit)
        baton = python_module("baton")
        front = supervisor.start("gateway", [*baton, "gateway", model], _env(cluster, gateway))
        started: Counter[str] = Counter()
        for worker in workers:
            env = _env(cluster, worker.settings, worker.engine)
            name = f"{worker.role}-{started[worker.role]}"
            supervisor.start(name, [*baton, worker.role, model], env)
            started[worker.role] += 1
        _serve(supervisor, front, model, gateway)


def _check_address(gateway: GatewaySettings) -> int:
    try:
        return free_port(gateway.host, gateway.port)
    except (OSError, OverflowError) as error:
        where = f"--host {gateway.host} --port {gateway.port}"
        raise SetupError(f"cannot listen on {where}: {error}") from error


def _check_redis(url: str) -> None:
    try:
        with redis.Redis.from_url(url, socket_timeout=5, socket_connect_timeout=5) as client:
            client.ping()
    except (redis.RedisError, ValueError) as error:  # the URL is not shown: it may hold a password
        raise SetupError(f"cannot use the Redis at --redis-url: {error}") from error


def _prepare(
    model: str, revision: str | None, tokenizer: str | None, workers: Sequence[WorkerPlan]
) -> tuple[Checkpoint, list[WorkerPlan]]:
    """Download all that the services will read, weights last, and give each worker its share."""
    _log.info("fetching %s", model)
    checkpoint = fetch_checkpoint(model, revision, weights=False)

    from baton.models.spec import load_spec  # slow to import, so after a misspelt name has failed

    parameters = load_spec(checkpoint.folder).parameter_count
    if tokenizer:
        fetch_checkpoint(tokenizer, weights=False)
    engines = [worker.engine for worker in workers]
    real = any(engine.load_format != "dummy" for engine in engines)
    names = {engine.draft_model for engine in engines if engine.speculate != "off"}
    drafts = {name: fetch_checkpoint(name, weights=real) for name in names if name}

    workers = share_cores(workers, host.usable_cores())
    if sum(engine.device != "cpu" for engine in engines) > 1:
        weights = [_weight_bytes(engine, parameters, drafts) for engine in engines]
        workers = share_cards(workers, weights, host.card_bytes())
    return fetch_checkpoint(model, checkpoint.commit, weights=real), workers


def _weight_bytes(engine: EngineConfig, parameters: int, drafts: dict[str, Checkpoint]) -> int:
    """On a GPU. A draft counts as large as its files: a head's config does not give its size."""
    size = parameters * (4 if engine.dtype == "float32" else 2)
    if engine.speculate != "off" and engine.draft_model:
        folder = drafts[engine.draft_model].folder
        files = list(folder.glob("*.safetensors")) or list(folder.glob("pytorch_model.bin"))
        size += sum(file.stat().st_size for file in files)
    return size


def _env(*settings: Any) -> dict[str, str]:
    """A child's settings and no other's. They may be secret, and anyone can read a command line."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(ENV_PREFIX)}
    return inherited | as_environment(*settings) | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


def _start_redis(supervisor: Supervisor, cluster: ClusterSettings) -> str:
    if not local_redis.installed_server():
        _log.warning("no redis-server or valkey-server on PATH: using fakeredis, which is slower")
    port = free_port()
    quiet = cluster.log_level != "debug"
    child = supervisor.start("redis", local_redis.redis_command(port), _env(), quiet=quiet)
    local_redis.wait_until_listening(child.process, port)
    return f"redis://127.0.0.1:{port}"


def _serve(supervisor: Supervisor, front: Child, model: str, gateway: GatewaySettings) -> None:
    name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(gateway.host, gateway.host)
    url = f"http://[{name}]:{gateway.port}" if ":" in name else f"http://{name}:{gateway.port}"
    deadline = time.monotonic() + START_SECONDS

    def ready() -> bool:
        if time.monotonic() > deadline:
            raise SetupError(f"the cluster was not ready after {START_SECONDS} s")
        return gateway_is_ready(f"{url}/ready")

    def give_up(child: Child) -> None:
        raise SetupError(child.describe_end())

    def carry_on(child: Child) -> None:
        if child is front:
            give_up(child)
        _log.error("%s; the others serve on", child.describe_end())

    if supervisor.watch(until=ready, on_end=give_up):
        print(_greeting(url, model, keyed=bool(gateway.api_key)), flush=True)
        supervisor.watch(until=lambda: False, on_end=carry_on)


def _greeting(url: str, model: str, *, keyed: bool) -> str:
    # A completion, because it works without a chat template too.
    body = json.dumps({"model": model, "prompt": "Once upon a time", "max_tokens": 32})
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if keyed else ""
    headers = f"-H 'Content-Type: application/json'{key}"
    curl = f"curl {shlex.quote(url + '/v1/completions')} {headers} -d {shlex.quote(body)}"
    return f"\nBaton is ready at {url}/v1. Stop it with Ctrl-C, or try:\n\n  {curl}\n"
