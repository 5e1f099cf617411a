"""The routes for probes, Prometheus and operators."""

import msgspec
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

import baton
from baton.services.gateway.bodies import json_response
from baton.services.gateway.errors import ApiError
from baton.services.gateway.metrics import Metrics
from baton.services.router import Router, WorkerView


def probe_routes(router: Router, metrics: Metrics) -> APIRouter:
    routes = APIRouter(tags=["Operations"])

    @routes.get("/health")
    async def health() -> Response:
        return json_response({"status": "alive"})

    @routes.get("/ready")
    async def ready() -> Response:
        if not router.ready:
            raise ApiError(503, "Waiting for workers.")
        return json_response({"status": "ready"})

    @routes.get("/version")
    async def version() -> Response:
        return json_response({"version": baton.__version__})

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return routes


def admin_routes(router: Router) -> APIRouter:
    routes = APIRouter(tags=["Operations"])

    @routes.get("/admin/workers")
    async def workers() -> Response:
        return json_response({"workers": [_row(worker) for worker in router.workers()]})

    return routes


def _row(worker: WorkerView) -> dict[str, object]:
    info = worker.info
    row = {"id": info.id, "role": info.role, "state": worker.state, "tp": info.tp, "pid": info.pid}
    return row | msgspec.structs.asdict(worker.load)
