"""TGI's routes."""

from functools import partial

from fastapi import APIRouter, Request, Response

import baton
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
from baton.services.gateway.http.bodies import read_body
from baton.services.gateway.http.responses import json_response
from baton.services.gateway.pipeline import Pipeline
from baton.services.gateway.prompt.builder import MAX_REQUEST_CHOICES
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

    @routes.get("/info", **response_docs(Info))
    async def info() -> Response:
        length = pipeline.backend.limits().max_model_len
        return json_response(
            Info(
                model_id=pipeline.model,
                model_pipeline_tag="text-generation",
                max_input_tokens=length - 1,
                max_total_tokens=length,
                max_best_of=1,
                max_stop_sequences=MAX_STOPS,
                max_client_batch_size=MAX_REQUEST_CHOICES,
                router="baton",
                version=baton.__version__,
            )
        )

    return routes
