"""The gateway process."""

import asyncio
import gc
import logging
import os
import signal
import socket
import ssl
from typing import TYPE_CHECKING

import prometheus_client
import uvicorn
import uvloop
from prometheus_client.multiprocess import MultiProcessCollector

from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.overrides import overridden
from baton.proto.errors import SetupError
from baton.services.common.http_policy import is_loopback
from baton.services.common.keys import Keys, load_keys
from baton.services.common.limits import allow_many_connections
from baton.services.common.no_torch import keep_torch_out
from baton.services.common.settings import ClusterSettings, GatewaySettings
from baton.services.common.worker_metrics import WorkerCollector
from baton.services.gateway.adapters.names import named_adapters
from baton.services.gateway.adapters.registry import AdapterRegistry
from baton.services.gateway.adapters.table import SharedTable
from baton.services.gateway.api.openai.batches.runner import BatchRunner
from baton.services.gateway.api.openai.responses.store import ResponseStore
from baton.services.gateway.app import create_app
from baton.services.gateway.http.connection import LimitedProtocol
from baton.services.gateway.http.shutdown import Drain, DrainingServer
from baton.services.gateway.pipeline import load_pipeline
from baton.services.gateway.storage.batches import BatchStore
from baton.services.gateway.storage.files import FileStore
from baton.services.gateway.storage.journals import JournalStore
from baton.services.gateway.telemetry.balance_metrics import BalanceCollector
from baton.services.gateway.telemetry.log_metrics import LogCollector
from baton.services.gateway.telemetry.lora_metrics import AdapterCollector
from baton.services.gateway.telemetry.metrics import Metrics
from baton.services.gateway.telemetry.peers import Peers
from baton.services.gateway.telemetry.request_log import RequestLog
from baton.services.router import Router
from baton.services.router.balance.traffic import Targets

if TYPE_CHECKING:
    from baton.services.gateway.telemetry.spans import SpanWriter

SHUTDOWN_SECONDS = 1  # the wait for streams that outlast a drain, or after SIGINT
# A connection whose client has taken nothing for this long is dropped, with its buffers.
STUCK_SECONDS = 120
# Longer than clients and load balancers keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 95
# With Python's default of 700, each worker status starts garbage collections that find nothing.
GC_ALLOCATIONS = 50_000

_log = logging.getLogger(__name__)


def run_gateway(model: str, cluster: ClusterSettings, settings: GatewaySettings) -> None:
    """Serves until SIGINT or SIGTERM."""
    keys = load_keys(settings)
    _check_certificate(settings)
    if not settings.trust_remote_code:  # a checkpoint's own code may import torch
        keep_torch_out()
    allow_many_connections()
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    with _listen(settings.host, settings.port, settings.reuse_port) as listener:
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # connections inherit it
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STUCK_SECONDS * 1000)
        uvloop.run(_serve(model, cluster, settings, keys, listener))


async def _serve(
    model: str,
    cluster: ClusterSettings,
    settings: GatewaySettings,
    keys: Keys,
    listener: socket.socket,
) -> None:
    address, port = listener.getsockname()[:2]
    checkpoint = fetch_checkpoint(model, cluster.revision, weights=False)
    checkpoint = overridden(checkpoint, cluster.hf_overrides)
    gap = settings.max_gap_seconds
    targets = Targets(settings.max_ttft_ms / 1000, gap) if settings.balance_roles and gap else None
    router = Router(
        cluster,
        config_digest=checkpoint.config_digest,
        routing=settings.routing,
        max_queue_seconds=settings.max_queue_seconds,
        local_prefill_below=settings.local_prefill_below,
        initial_workers=settings.initial_workers,
        min_prefill=settings.min_prefill,
        min_decode=settings.min_decode,
        max_gap_seconds=gap,
        balance_for=targets,
    )
    name = f"{socket.gethostname()} {address} {port}"
    peers = Peers(cluster, checkpoint.config_digest, name)
    configured = named_adapters(settings.lora_modules, settings.model_names(model))
    registry = AdapterRegistry(SharedTable(cluster, checkpoint.config_digest), router, configured)
    pipeline = load_pipeline(checkpoint, cluster.tokenizer, settings, router, registry)
    _export_workers(pipeline.metrics, WorkerCollector(pipeline.model, router.workers, peers))
    pipeline.metrics.registry.register(AdapterCollector(pipeline.model, router.workers, registry))
    pipeline.metrics.registry.register(LogCollector(pipeline.model))
    pipeline.metrics.registry.register(BalanceCollector(pipeline.model, router.workers_for_load))
    spans = _spans(settings.otlp_traces_endpoint, pipeline.model)
    request_log, drain = RequestLog(pipeline.metrics, spans), Drain(cluster.drain_timeout)
    responses, journals = ResponseStore(cluster, settings), JournalStore(cluster)
    files = FileStore(cluster, settings.file_store_mb * 2**20, 0.5 if len(keys.api) > 1 else 1)
    batches = BatchRunner(
        BatchStore(files, checkpoint.config_digest), pipeline, lambda: _serving(router, registry)
    )
    debug = cluster.log_level == "debug"
    config = uvicorn.Config(
        create_app(
            pipeline,
            router,
            registry,
            responses,
            batches,
            journals,
            request_log,
            drain,
            settings,
            keys,
            address,
        ),
        http=LimitedProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="info" if debug else "error",
        access_log=debug,
        proxy_headers=False,
        server_header=False,
        root_path=f"/{(settings.root_path or '').strip('/')}".rstrip("/"),
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    server = DrainingServer(config, drain, shares_port=settings.reuse_port)
    # Once stopped, uvicorn raises the signal again for the handler that it found in place.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    gc.freeze()  # a full collection over everything loaded so far would pause every stream
    gc.set_threshold(GC_ALLOCATIONS)
    async with router, peers, registry, batches:
        _log.info("serving %s on %s port %d", model, address, port)
        if not keys.api and not is_loopback(address):
            _log.warning(
                "there is no API key, so anyone who can reach %s port %d can use the model: "
                "set BATON_API_KEY",
                *(address, port),
            )
        await _serve_unless_refused(server, listener, registry)
    await responses.objects.aclose()
    await journals.aclose()
    pipeline.grammars.close()
    if spans:
        spans.close()


async def _serve_unless_refused(
    server: uvicorn.Server, listener: socket.socket, registry: AdapterRegistry
) -> None:
    """Serves, but stops if the workers refuse an adapter of --lora-modules.

    Only workers can check adapters, and health probes cannot wait for them, so serving starts
    first.
    """

    async def try_adapters() -> None:
        try:
            await registry.verify_configured()
        except Exception:
            server.should_exit = True
            raise

    trial = asyncio.create_task(try_adapters())
    await server.serve([listener])
    if not trial.cancel():
        trial.result()


def _serving(router: Router, registry: AdapterRegistry) -> int:
    """The number of workers that take requests, or 0 while the gateway is not ready."""
    is_ready = router.ready and registry.ready
    return sum(worker.state == "ready" for worker in router.workers()) if is_ready else 0


def _export_workers(metrics: Metrics, collector: WorkerCollector) -> None:
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:  # where gateways on one port share counters
        metrics.registry = prometheus_client.CollectorRegistry()
        MultiProcessCollector(metrics.registry)  # type: ignore[no-untyped-call]
    metrics.registry.register(collector)


def _spans(endpoint: str | None, model: str) -> "SpanWriter | None":
    if endpoint is None:
        return None
    try:
        from baton.services.gateway.telemetry.spans import SpanWriter
    except ImportError as error:
        raise SetupError("--otlp-traces-endpoint needs `pip install baton-serve[otel]`") from error
    return SpanWriter(endpoint, model)


def _check_certificate(settings: GatewaySettings) -> None:
    if settings.ssl_certfile is None:
        if settings.ssl_keyfile is not None:
            raise SetupError("--ssl-keyfile needs --ssl-certfile")
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except OSError as error:
        raise SetupError(
            f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key, "
            f"with no password: {error}"
        ) from error


def _listen(host: str, port: int, shared: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, reuse_port=shared)
    except (OSError, OverflowError) as error:
        raise SetupError(
            f"cannot listen on {host} port {port}; change --host or --port: {error}"
        ) from error
