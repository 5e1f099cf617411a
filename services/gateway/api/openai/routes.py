"""OpenAI's routes, and the pooling routes. `parse_request` also serves `baton.LLM` and batches."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from baton.services.gateway.api.formatter import Formatter
from baton.services.gateway.api.openai.chat import ChatBody, ChatFields, parse_chat
from baton.services.gateway.api.openai.chat_output import CHAT_EVENTS, ChatCompletion, ChatFormatter
from baton.services.gateway.api.openai.completions import (
    COMPLETION_EVENTS,
    Completion,
    CompletionBody,
    CompletionFormatter,
    parse_completion,
)
from baton.services.gateway.api.openai.responses import request as responses
from baton.services.gateway.api.openai.responses.output import ResponsesFormatter
from baton.services.gateway.api.pooling.protocols import POOLING_ROUTES
from baton.services.gateway.api.schema_page import EventTypes, request_docs, response_docs
from baton.services.gateway.api.streaming import GenerationResponse
from baton.services.gateway.api.structured_outputs import StructuredOutputFields
from baton.services.gateway.api.unsupported import refuse_unhandled
from baton.services.gateway.http.bodies import read_body
from baton.services.gateway.http.responses import json_response
from baton.services.gateway.pipeline import Pipeline
from baton.services.gateway.request import Json, ServingOptions, TextRequest
from baton.services.gateway.run import Run

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
FIELDS: dict[str, tuple[type[Struct], ...]] = {
    COMPLETIONS: (CompletionBody, StructuredOutputFields, ServingOptions),
    CHAT: (ChatFields, ChatBody, StructuredOutputFields, ServingOptions),
    RESPONSES: responses.FIELDS,
    **{path: (route.body, ServingOptions) for path, route in POOLING_ROUTES.items()},
}
_PROTOCOLS: dict[
    str, tuple[Callable[[Json], tuple[Any, TextRequest]], Callable[..., Formatter]]
] = {
    COMPLETIONS: (parse_completion, CompletionFormatter),
    CHAT: (parse_chat, ChatFormatter),
    RESPONSES: (responses.parse_responses, ResponsesFormatter),
    **{path: (route.parse, route.formatter) for path, route in POOLING_ROUTES.items()},
}


class ModelCard(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "baton"
    parent: str | None  # an adapter's base model
    max_model_len: int | None


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class Parsed(NamedTuple):
    """A checked request, and the means to make the formatter of its response."""

    request: TextRequest
    formatter: Callable[[Run], Formatter]
    stream: bool


def parse_request(path: str, fields: Json) -> Parsed:
    parse, formatter = _PROTOCOLS[path]
    refuse_unhandled(fields, FIELDS[path])
    body, request = parse(fields)
    return Parsed(request, lambda run: formatter(run, body), bool(fields.get("stream")))


def openai_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"])
    started = int(time.time())

    def model_card(name: str) -> ModelCard:
        parent = pipeline.model if pipeline.adapter_for(name) else None
        return ModelCard(
            id=name, created=started, parent=parent, max_model_len=pipeline.max_model_len
        )

    def add(path: str, name: str, schema: type, kinds: EventTypes = ()) -> None:
        @routes.post(path, name=name, **request_docs(FIELDS[path], answer=schema, events=kinds))
        async def generate(request: Request) -> Response:
            parsed = await read_body(request, partial(parse_request, path))
            run = await pipeline.prepare(parsed.request)
            return GenerationResponse(run, parsed.formatter(run), stream=parsed.stream)

    add(COMPLETIONS, "completions", Completion, COMPLETION_EVENTS)
    add(CHAT, "chat", ChatCompletion, CHAT_EVENTS)
    for path, route in POOLING_ROUTES.items():
        add(path, path.rpartition("/")[2], route.answer)

    @routes.get("/v1/models", **response_docs(ModelList))
    async def models() -> Response:
        cards = list(map(model_card, [pipeline.model, *pipeline.adapters]))
        return json_response(ModelList(data=cards))

    @routes.get("/v1/models/{name:path}", **response_docs(ModelCard))
    async def model(name: str) -> Response:
        return json_response(model_card(name))

    return routes
