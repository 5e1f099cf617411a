"""The routes for probes, Prometheus and operators."""

from collections.abc import Awaitable
from importlib.resources import files

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

import baton
from baton.proto.control import Chore, Role
from baton.services.common.worker_snapshot import WorkerSnapshot
from baton.services.gateway.adapters.registry import Registry
from baton.services.gateway.api import schemas
from baton.services.gateway.api.openapi import gives, takes
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.bodies import json_response, read_struct
from baton.services.gateway.http.shutdown import Drain
from baton.services.gateway.telemetry.metrics import Metrics
from baton.services.gateway.telemetry.request_log import Journal
from baton.services.router import Router

# By path: the file in page/, and its type.
_PAGE = {
    "/": ("index.html", "text/html"),
    "/docs": ("docs.html", "text/html"),
    "/page/docs.js": ("docs.js", "text/javascript"),
    "/page/main.js": ("main.js", "text/javascript"),
    "/page/chat.js": ("chat.js", "text/javascript"),
    "/page/fleet.js": ("fleet.js", "text/javascript"),
    "/page/plots.js": ("plots.js", "text/javascript"),
    "/page/common.js": ("common.js", "text/javascript"),
    "/page/style.css": ("style.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


class NewRole(msgspec.Struct):
    role: Role


def probe_routes(router: Router, registry: Registry, metrics: Metrics, drain: Drain) -> APIRouter:
    routes = APIRouter(tags=["Operations"])

    @routes.get("/health", **gives(schemas.Status))
    async def health() -> Response:
        return json_response({"status": "alive"})

    @routes.get("/ready", **gives(schemas.Status))
    async def ready() -> Response:
        if drain.begun:
            raise ApiError(503, "The gateway is shutting down.")
        if not (router.ready and registry.ready):
            raise ApiError(503, "Waiting for workers.")
        return json_response({"status": "ready"})

    @routes.get("/version", **gives(schemas.Version))
    async def version() -> Response:
        return json_response({"version": baton.__version__})

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return routes


def page_routes() -> APIRouter:
    """The page holds no data, so it needs no key: it asks for the keys of the routes it calls."""
    routes = APIRouter(include_in_schema=False)

    def add(path: str, name: str, kind: str) -> None:
        @routes.get(path)
        def read() -> Response:
            content = files(__package__).joinpath("page", name).read_bytes()
            return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    for path, (name, kind) in _PAGE.items():
        add(path, name, kind)
    return routes


def admin_routes(router: Router, journal: Journal) -> APIRouter:
    routes = APIRouter(tags=["Operations"])

    async def command(worker_id: str, order: Awaitable[None]) -> Response:
        try:
            await order
        except KeyError:
            raise _no_worker(worker_id) from None
        # One that had nothing to finish may have left already.
        rows = [_row(worker) for worker in router.workers() if worker.info.id == worker_id]
        return json_response({"workers": rows})

    @routes.get("/admin/workers", **gives(schemas.Workers))
    async def workers() -> Response:
        return json_response({"workers": [_row(worker) for worker in router.workers()]})

    @routes.post("/admin/workers/{id}/drain", **gives(schemas.Workers))
    async def drain(id: str) -> Response:
        return await command(id, router.drain(id))

    @routes.post("/admin/workers/{id}/role", **takes(NewRole, answer=schemas.Workers))
    async def role(id: str, request: Request) -> Response:
        body = await read_struct(request, NewRole)
        return await command(id, router.set_role(id, body.role))

    async def profile(worker_id: str, chore: Chore) -> Response:
        try:
            return json_response({"trace": await router.operate(worker_id, chore)})
        except KeyError:
            raise _no_worker(worker_id) from None

    @routes.post("/admin/workers/{id}/start-profile", **gives(schemas.Profile))
    async def start_profile(id: str) -> Response:
        return await profile(id, "start-profile")

    @routes.post("/admin/workers/{id}/stop-profile", **gives(schemas.Profile))
    async def stop_profile(id: str) -> Response:
        return await profile(id, "stop-profile")

    @routes.post("/admin/reset-prefix-cache", **gives(schemas.Workers))
    async def reset_prefix_cache() -> Response:
        ready = await router.operate_all("reset-prefix-cache")
        return json_response({"workers": [_row(worker) for worker in ready]})

    @routes.get("/admin/requests", **gives(schemas.Requests))
    async def requests() -> Response:
        return json_response({"requests": list(journal.recent)})

    return routes


def _no_worker(worker_id: str) -> ApiError:
    return ApiError(404, f"There is no worker {worker_id[:100]!r}.")


def _row(worker: WorkerSnapshot) -> dict[str, object]:
    info = worker.info
    row = {"id": info.id, "role": info.role, "state": worker.state, "pid": info.pid}
    row |= {"tp": info.tp, "pp": info.pp, "version": info.version, "fingerprint": info.fingerprint}
    row["weights"] = info.weights
    return row | msgspec.structs.asdict(worker.load)
