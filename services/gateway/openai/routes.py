"""OpenAI's routes."""

import time

from fastapi import APIRouter, Request, Response

from baton.services.gateway.answer import Answer
from baton.services.gateway.bodies import json_response, read_fields
from baton.services.gateway.openai.chat import ChatBody, ChatFields, ChatFormat, parse_chat
from baton.services.gateway.openai.completions import (
    CompletionBody,
    CompletionFormat,
    parse_completion,
)
from baton.services.gateway.openai.fields import SharedFields
from baton.services.gateway.openai.responses import ResponsesBody, ResponsesFormat, parse_responses
from baton.services.gateway.openai.wording import OpenAIFormat
from baton.services.gateway.openapi import takes
from baton.services.gateway.pipeline import Pipeline
from baton.services.gateway.request import Json, TextRequest


def openai_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"])
    started = int(time.time())

    def model_card(name: str) -> Json:
        card = {"id": name, "object": "model", "created": started, "owned_by": "baton"}
        return card | {"max_model_len": pipeline.max_model_len}

    async def answer(body: SharedFields, request: TextRequest, kind: type[OpenAIFormat]) -> Answer:
        pipeline.check_model(body.model)
        run = await pipeline.prepare(request)
        return Answer(run, kind(run, body), stream=body.stream)

    @routes.post("/v1/completions", **takes(CompletionBody, streams=True))
    async def completions(request: Request) -> Response:
        return await answer(*parse_completion(await read_fields(request)), CompletionFormat)

    @routes.post("/v1/chat/completions", **takes((ChatFields, ChatBody), streams=True))
    async def chat(request: Request) -> Response:
        return await answer(*parse_chat(await read_fields(request)), ChatFormat)

    @routes.post("/v1/responses", **takes(ResponsesBody, streams=True))
    async def responses(request: Request) -> Response:
        body, text_request = parse_responses(await read_fields(request))
        pipeline.check_model(body.model)
        run = await pipeline.prepare(text_request)
        return Answer(run, ResponsesFormat(run, body), stream=body.stream)

    @routes.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card(pipeline.model)]})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        pipeline.check_model(name)
        return json_response(model_card(name))

    return routes
