"""The /v1 routes."""

import contextlib
import time

from fastapi import APIRouter, Request, Response

from baton.services.gateway.answer import Answer
from baton.services.gateway.bodies import json_response, read_fields
from baton.services.gateway.errors import ApiError
from baton.services.gateway.openai.chat import ChatFormat, parse_chat
from baton.services.gateway.openai.completions import CompletionFormat, parse_completion
from baton.services.gateway.openai.fields import SharedFields
from baton.services.gateway.openai.wording import Json, OpenAIFormat
from baton.services.gateway.pipeline import Pipeline
from baton.services.gateway.request import TextRequest
from baton.services.router import ServingError

# huggingface_hub's InferenceClient sends "dummy" when it has only a URL.
_ANY_MODEL = ("", "dummy")


def openai_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter()
    started = int(time.time())

    def check_model(name: str) -> None:
        if name != pipeline.model and name not in _ANY_MODEL:
            message = f"The model {name[:200]!r} does not exist. This is {pipeline.model!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    def model_card() -> Json:
        card = {"id": pipeline.model, "object": "model", "created": started, "owned_by": "baton"}
        max_model_len = None
        with contextlib.suppress(ServingError):  # only workers know it
            max_model_len = pipeline.router.limits().max_model_len
        return card | {"max_model_len": max_model_len}

    async def answer(body: SharedFields, request: TextRequest, kind: type[OpenAIFormat]) -> Answer:
        check_model(body.model)
        run = await pipeline.prepare(request)
        return Answer(run, kind(run, body), stream=body.stream)

    @routes.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(*parse_completion(await read_fields(request)), CompletionFormat)

    @routes.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(*parse_chat(await read_fields(request)), ChatFormat)

    @routes.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card()]})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name)
        return json_response(model_card())

    return routes
