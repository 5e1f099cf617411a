"""OpenAI's routes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from baton.services.gateway.api import events, schemas
from baton.services.gateway.api.openai.chat import ChatBody, ChatFields, ChatFormat, parse_chat
from baton.services.gateway.api.openai.completions import (
    CompletionBody,
    CompletionFormat,
    parse_completion,
)
from baton.services.gateway.api.openai.embeddings import (
    EmbeddingsBody,
    EmbeddingsFormat,
    parse_embeddings,
)
from baton.services.gateway.api.openai.responses import (
    ResponsesBody,
    ResponsesFormat,
    parse_responses,
)
from baton.services.gateway.api.openapi import gives, takes
from baton.services.gateway.api.streaming import Answer, Format
from baton.services.gateway.api.structured_outputs import ShapeFields
from baton.services.gateway.api.unsupported import refuse_unread
from baton.services.gateway.http.bodies import json_response, read_body
from baton.services.gateway.pipeline import Pipeline, Run
from baton.services.gateway.request import Handling, Json, TextRequest

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
EMBEDDINGS = "/v1/embeddings"
FIELDS: dict[str, tuple[type[Struct], ...]] = {
    COMPLETIONS: (CompletionBody, ShapeFields, Handling),
    CHAT: (ChatFields, ChatBody, ShapeFields, Handling),
    RESPONSES: (ResponsesBody, ShapeFields, Handling),
    EMBEDDINGS: (EmbeddingsBody, Handling),
}
_PROTOCOLS: dict[str, tuple[Callable[[Json], tuple[Any, TextRequest]], Callable[..., Format]]] = {
    COMPLETIONS: (parse_completion, CompletionFormat),
    CHAT: (parse_chat, ChatFormat),
    RESPONSES: (parse_responses, ResponsesFormat),
    EMBEDDINGS: (parse_embeddings, EmbeddingsFormat),
}


class Parsed(NamedTuple):
    request: TextRequest
    wording: Callable[[Run], Format]
    stream: bool


def parse_request(path: str, fields: Json) -> Parsed:
    parse, wording = _PROTOCOLS[path]
    refuse_unread(fields, FIELDS[path])
    body, request = parse(fields)
    return Parsed(request, lambda run: wording(run, body), bool(fields.get("stream")))


def openai_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"])
    started = int(time.time())

    def model_card(name: str) -> Json:
        card = {"id": name, "object": "model", "created": started, "owned_by": "baton"}
        parent = pipeline.model if pipeline.adapter_for(name) else None
        return card | {"parent": parent, "max_model_len": pipeline.max_model_len}

    def add(path: str, name: str, schema: type, kinds: events.Kinds = ()) -> None:
        @routes.post(path, name=name, **takes(FIELDS[path], answer=schema, events=kinds))
        async def generate(request: Request) -> Response:
            parsed = await read_body(request, partial(parse_request, path))
            run = await pipeline.prepare(parsed.request)
            return Answer(run, parsed.wording(run), stream=parsed.stream)

    add(COMPLETIONS, "completions", schemas.Completion, events.COMPLETION)
    add(CHAT, "chat", schemas.ChatCompletion, events.CHAT)
    add(RESPONSES, "responses", schemas.ModelResponse, events.RESPONSE)
    add(EMBEDDINGS, "embeddings", schemas.Embeddings)

    @routes.get("/v1/models", **gives(schemas.Models))
    async def models() -> Response:
        cards = list(map(model_card, [pipeline.model, *pipeline.adapters]))
        return json_response({"object": "list", "data": cards})

    @routes.get("/v1/models/{name:path}", **gives(schemas.Model))
    async def model(name: str) -> Response:
        return json_response(model_card(name))

    return routes
