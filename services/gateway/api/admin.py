"""The routes under /admin, with which operators inspect and command workers."""

from collections.abc import Awaitable

from fastapi import APIRouter, Request, Response
from msgspec import Struct, structs

from baton.proto.control import AdminCommand, Load, Role, WorkerRole
from baton.services.common.worker_snapshot import WorkerSnapshot
from baton.services.gateway.api.schema_page import request_docs, response_docs
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.bodies import read_struct
from baton.services.gateway.http.responses import json_response
from baton.services.gateway.telemetry.records import RequestRecord
from baton.services.gateway.telemetry.request_log import RequestLog
from baton.services.router import Router


class NewRole(Struct):
    role: Role


class Worker(Load, kw_only=True):
    id: str
    role: WorkerRole
    state: str
    pid: int
    tp: int
    pp: int
    version: str
    fingerprint: str
    weights: str


class Workers(Struct):
    workers: list[Worker]


class Profile(Struct):
    trace: str  # a path on the worker's host


class Requests(Struct):
    requests: list[RequestRecord]


def admin_routes(router: Router, request_log: RequestLog) -> APIRouter:
    routes = APIRouter(tags=["Operations"])

    async def command(worker_id: str, order: Awaitable[None]) -> Response:
        try:
            await order
        except KeyError:
            raise _no_worker(worker_id) from None
        # A drained worker that had nothing to finish may have left already.
        rows = [_row(worker) for worker in router.workers() if worker.info.id == worker_id]
        return json_response(Workers(rows))

    @routes.get("/admin/workers", **response_docs(Workers))
    async def workers() -> Response:
        return json_response(Workers([_row(worker) for worker in router.workers()]))

    @routes.post("/admin/workers/{id}/drain", **response_docs(Workers))
    async def drain(id: str) -> Response:
        return await command(id, router.drain(id))

    @routes.post("/admin/workers/{id}/role", **request_docs(NewRole, answer=Workers))
    async def role(id: str, request: Request) -> Response:
        body = await read_struct(request, NewRole)
        return await command(id, router.set_role(id, body.role))

    async def profile(worker_id: str, action: AdminCommand) -> Response:
        try:
            return json_response(Profile(await router.run_command(worker_id, action)))
        except KeyError:
            raise _no_worker(worker_id) from None

    @routes.post("/admin/workers/{id}/start-profile", **response_docs(Profile))
    async def start_profile(id: str) -> Response:
        return await profile(id, "start-profile")

    @routes.post("/admin/workers/{id}/stop-profile", **response_docs(Profile))
    async def stop_profile(id: str) -> Response:
        return await profile(id, "stop-profile")

    @routes.post("/admin/reset-prefix-cache", **response_docs(Workers))
    async def reset_prefix_cache() -> Response:
        ready = await router.broadcast_command("reset-prefix-cache")
        return json_response(Workers([_row(worker) for worker in ready]))

    @routes.get("/admin/requests", **response_docs(Requests))
    async def requests() -> Response:
        return json_response(Requests(list(request_log.recent)))

    return routes


def _no_worker(worker_id: str) -> ApiError:
    return ApiError(404, f"There is no worker {worker_id[:100]!r}.")


def _row(worker: WorkerSnapshot) -> Worker:
    info = worker.info
    return Worker(
        id=info.id,
        role=info.role,
        state=worker.state,
        pid=info.pid,
        tp=info.tp,
        pp=info.pp,
        version=info.version,
        fingerprint=info.fingerprint,
        weights=info.weights,
        **structs.asdict(worker.load),
    )
