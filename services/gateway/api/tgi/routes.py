"""TGI's routes."""

import os
from functools import partial

from fastapi import APIRouter, Request, Response

import baton
from baton.services.common.limits import most_connections
from baton.services.gateway.api.schema_page import error_docs, request_docs, response_docs
from baton.services.gateway.api.streaming import GenerationResponse
from baton.services.gateway.api.tgi.output import (
    EVENTS,
    ErrorResponse,
    Generated,
    GenerateFormatter,
    Info,
)
from baton.services.gateway.api.tgi.request import GenerateBody, RootBody, parse_generate
from baton.services.gateway.api.tgi.vertex import Predictions, VertexBody, parse_instances, predict
from baton.services.gateway.http.bodies import read_body
from baton.services.gateway.http.responses import json_response
from baton.services.gateway.pipeline import Pipeline
from baton.services.gateway.prompt.builder import MAX_REQUEST_CHOICES
from baton.services.gateway.prompt.grammar.children import CHILDREN
from baton.services.gateway.request import (
    MAX_STOPS,
)


def tgi_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(tags=["TGI"], responses=error_docs(ErrorResponse))

    async def answer(request: Request, stream: bool | None) -> Response:
        """Serves any of the three routes. `stream` is None at the root, where the body decides."""
        body, parsed = await read_body(request, partial(parse_generate, stream))
        run = await pipeline.prepare(parsed)
        return GenerationResponse(
            run, GenerateFormatter(run, body, in_list=stream is None), stream=body.stream
        )

    @routes.post("/generate", **request_docs(GenerateBody, answer=Generated))
    async def generate(request: Request) -> Response:
        return await answer(request, False)

    @routes.post("/generate_stream", **request_docs(GenerateBody, answer=None, events=EVENTS))
    async def generate_stream(request: Request) -> Response:
        return await answer(request, True)

    @routes.post("/", **request_docs(RootBody, answer=list[Generated], events=EVENTS))
    async def generate_or_stream(request: Request) -> Response:
        return await answer(request, None)

    @routes.post("/vertex", **request_docs(VertexBody, answer=Predictions))
    async def vertex(request: Request) -> Response:
        requests = await read_body(request, parse_instances)
        return json_response(await predict(pipeline, requests, request))

    if path := os.environ.get("AIP_PREDICT_ROUTE"):  # a route that exists keeps its meaning
        routes.post(f"/{path.lstrip('/')}", include_in_schema=False)(vertex)

    @routes.get("/info", **response_docs(Info))
    async def info() -> Response:
        length = pipeline.backend.limits().max_model_len
        return json_response(
            Info(
                model_id=pipeline.model,
                model_sha=pipeline.commit,
                model_pipeline_tag="text-generation",
                max_concurrent_requests=most_connections(),
                max_input_tokens=length - 1,
                max_total_tokens=length,
                max_best_of=1,
                max_stop_sequences=MAX_STOPS,
                max_client_batch_size=MAX_REQUEST_CHOICES,
                validation_workers=CHILDREN,
                router="baton",
                version=baton.__version__,
            )
        )

    return routes
