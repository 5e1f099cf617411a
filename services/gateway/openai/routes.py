"""OpenAI's routes."""

import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from baton.services.gateway import schemas
from baton.services.gateway.answer import Answer, Format
from baton.services.gateway.bodies import json_response, read_fields
from baton.services.gateway.grammar.forms import ShapeFields
from baton.services.gateway.openai.chat import ChatBody, ChatFields, ChatFormat, parse_chat
from baton.services.gateway.openai.completions import (
    CompletionBody,
    CompletionFormat,
    parse_completion,
)
from baton.services.gateway.openai.responses import ResponsesBody, ResponsesFormat, parse_responses
from baton.services.gateway.openapi import gives, takes
from baton.services.gateway.pipeline import Pipeline, Run
from baton.services.gateway.request import Handling, Json, TextRequest
from baton.services.gateway.unread import refuse_unread

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
FIELDS: dict[str, tuple[type[Struct], ...]] = {
    COMPLETIONS: (CompletionBody, ShapeFields, Handling),
    CHAT: (ChatFields, ChatBody, ShapeFields, Handling),
    RESPONSES: (ResponsesBody, ShapeFields, Handling),
}
_PROTOCOLS: dict[str, tuple[Callable[[Json], tuple[Any, TextRequest]], Callable[..., Format]]] = {
    COMPLETIONS: (parse_completion, CompletionFormat),
    CHAT: (parse_chat, ChatFormat),
    RESPONSES: (parse_responses, ResponsesFormat),
}


async def begin(pipeline: Pipeline, path: str, fields: Json) -> tuple[Run, Format, bool]:
    """A checked request, how to word its answer, and whether to stream that."""
    parse, wording = _PROTOCOLS[path]
    refuse_unread(fields, FIELDS[path])
    body, request = parse(fields)
    pipeline.check_model(body.model)
    run = await pipeline.prepare(request)
    return run, wording(run, body), body.stream


def openai_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"])
    started = int(time.time())

    def model_card(name: str) -> Json:
        card = {"id": name, "object": "model", "created": started, "owned_by": "baton"}
        return card | {"max_model_len": pipeline.max_model_len}

    def add(path: str, name: str, schema: type) -> None:
        @routes.post(path, name=name, **takes(FIELDS[path], answer=schema, streams=True))
        async def generate(request: Request) -> Response:
            run, wording, stream = await begin(pipeline, path, await read_fields(request))
            return Answer(run, wording, stream=stream)

    add(COMPLETIONS, "completions", schemas.Completion)
    add(CHAT, "chat", schemas.ChatCompletion)
    add(RESPONSES, "responses", schemas.ModelResponse)

    @routes.get("/v1/models", **gives(schemas.Models))
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card(pipeline.model)]})

    @routes.get("/v1/models/{name:path}", **gives(schemas.Model))
    async def model(name: str) -> Response:
        pipeline.check_model(name)
        return json_response(model_card(name))

    return routes
