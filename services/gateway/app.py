"""Builds the FastAPI app from the routes, their guards and the error handlers."""

from collections.abc import Callable
from functools import partial

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import baton
from baton.services.common.http_policy import SitePolicy
from baton.services.common.keys import Keys
from baton.services.common.settings import GatewaySettings, split_list
from baton.services.gateway.adapters.registry import AdapterRegistry
from baton.services.gateway.api.admin import admin_routes
from baton.services.gateway.api.anthropic import output as anthropic
from baton.services.gateway.api.anthropic.routes import anthropic_routes
from baton.services.gateway.api.health import health_routes
from baton.services.gateway.api.lora import adapter_routes
from baton.services.gateway.api.openai.audio.routes import audio_routes
from baton.services.gateway.api.openai.batches.routes import batch_routes
from baton.services.gateway.api.openai.batches.runner import BatchRunner
from baton.services.gateway.api.openai.responses.routes import responses_routes
from baton.services.gateway.api.openai.responses.store import ResponseStore
from baton.services.gateway.api.openai.routes import openai_routes
from baton.services.gateway.api.schema_page import error_docs, serve_schema
from baton.services.gateway.api.tgi import output as tgi
from baton.services.gateway.api.tgi.routes import tgi_routes
from baton.services.gateway.api.token_route import token_routes
from baton.services.gateway.api.tokenize import tokenizer_routes
from baton.services.gateway.api.training.routes import pause_routes, update_routes
from baton.services.gateway.api.web_page import page_routes
from baton.services.gateway.errors import ApiError, as_api_error
from baton.services.gateway.http.auth import Guards
from baton.services.gateway.http.bodies import LAST_EVENT_ID
from baton.services.gateway.http.errors import ErrorResponse, error_body
from baton.services.gateway.http.responses import json_response
from baton.services.gateway.http.shutdown import Drain
from baton.services.gateway.pipeline import Pipeline
from baton.services.gateway.storage.journals import JournalStore
from baton.services.gateway.telemetry.request_log import FAILURE, RequestLog, RequestLogMiddleware
from baton.services.router import Router, ServingError

# How an error is written, by the route's tag. All other routes use OpenAI's form.
_ERROR_BODIES: dict[str, Callable[[ApiError], object]] = {
    "Anthropic": anthropic.error_body,
    "TGI": tgi.error_body,
}


def create_app(
    pipeline: Pipeline,
    router: Router,
    registry: AdapterRegistry,
    responses: ResponseStore,
    batches: BatchRunner,
    journals: JournalStore,
    request_log: RequestLog,
    drain: Drain,
    settings: GatewaySettings,
    keys: Keys,
    listen_address: str,
) -> FastAPI:
    origins = split_list(settings.allowed_origins)
    sites = SitePolicy(listen_address, origins, split_list(settings.allowed_hosts))
    guards = Guards(keys, sites, listen_address)
    app = FastAPI(
        title="Baton",
        version=baton.__version__,
        openapi_url=None,  # FastAPI's own pages load scripts from other sites, and skip the guards
        dependencies=[Depends(guards.site)],
        responses=error_docs(ErrorResponse),
    )
    # First, because Vertex AI's health route may lie under /v1/models.
    app.include_router(health_routes(router, registry, pipeline.metrics, drain))
    app.state.takes_media, app.state.journals = bool(pipeline.media.modalities), journals
    user, admin = Depends(guards.user), Depends(guards.admin)
    serving = [user, Depends(drain.admit)]
    if settings.reuse_port:  # the client may have had its answer to /ready from another process
        serving.append(Depends(router.await_first_workers))
    stored = partial(responses_routes, store=responses)
    for routes in (
        openai_routes,
        audio_routes,
        stored,
        anthropic_routes,
        tgi_routes,
        token_routes,
        tokenizer_routes,
    ):
        app.include_router(routes(pipeline), dependencies=serving)
    app.include_router(batch_routes(batches), dependencies=serving)
    app.include_router(admin_routes(router, request_log), dependencies=[admin])
    app.include_router(adapter_routes(registry, pipeline.names), dependencies=[admin])
    app.include_router(pause_routes(router), dependencies=[admin])
    app.include_router(update_routes(router, settings.trainer_vllm_version), dependencies=[admin])
    app.include_router(page_routes())
    app.add_middleware(RequestLogMiddleware, request_log=request_log)
    if origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    for kind in (ApiError, ServingError, HTTPException, RecursionError, Exception):
        app.add_exception_handler(kind, _error_response)
    serve_schema(app)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    (tag,) = getattr(request.scope.get("route"), "tags", None) or [""]
    make_body = _ERROR_BODIES.get(tag, error_body)
    if isinstance(error, HTTPException):
        failure = ApiError(error.status_code, error.detail)
        return json_response(make_body(failure), failure.status, error.headers)
    failure = request.scope[FAILURE] = as_api_error(error)
    if failure.status == 429 and (event_id := request.headers.get(LAST_EVENT_ID)):
        await request.app.state.journals.renew(event_id)
    return json_response(make_body(failure), failure.status, failure.headers)
