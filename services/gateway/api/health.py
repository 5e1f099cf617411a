"""The routes that need no key: liveness, readiness, the version and Prometheus metrics."""

import os

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

import baton
from baton.services.gateway.adapters.registry import AdapterRegistry
from baton.services.gateway.api.schema_page import response_docs
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.responses import json_response
from baton.services.gateway.http.shutdown import Drain
from baton.services.gateway.telemetry.metrics import Metrics
from baton.services.router import Router


class Health(Struct):
    status: str


class Version(Struct):
    version: str


def health_routes(
    router: Router, registry: AdapterRegistry, metrics: Metrics, drain: Drain
) -> APIRouter:
    routes = APIRouter(tags=["Operations"])

    async def ready() -> Response:
        if drain.begun:
            raise ApiError(503, "The gateway is shutting down.")
        if not (router.ready and registry.ready):
            raise ApiError(503, "Waiting for workers.")
        return json_response(Health("ready"))

    # Vertex AI sends requests while this route answers 200, so it is readiness even as /health.
    if path := os.environ.get("AIP_HEALTH_ROUTE"):
        routes.get(f"/{path.lstrip('/')}", include_in_schema=False)(ready)
    routes.get("/ready", **response_docs(Health))(ready)

    @routes.get("/health", **response_docs(Health))
    async def health() -> Response:
        return json_response(Health("alive"))

    @routes.get("/version", **response_docs(Version))
    async def version() -> Response:
        return json_response(Version(baton.__version__))

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return routes
