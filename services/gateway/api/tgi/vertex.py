"""TGI's route for Vertex AI: several requests in one body, each answered with its text."""

import asyncio
from typing import Annotated, Any

from msgspec import Meta, Struct
from starlette.requests import Request

from baton.services.gateway.api.openai.routes import CHAT, parse_request
from baton.services.gateway.api.tgi.request import parse_generate
from baton.services.gateway.errors import HUNG_UP, ApiError, bad_field
from baton.services.gateway.http.bodies import convert
from baton.services.gateway.pipeline import Pipeline
from baton.services.gateway.request import Json, TextRequest

MAX_INSTANCES = 128


class VertexBody(Struct):
    # Each is a body of /generate, or of /v1/chat/completions.
    instances: Annotated[list[Json], Meta(min_length=1, max_length=MAX_INSTANCES)]


class Predictions(Struct):
    predictions: list[str]


def parse_instances(fields: Json) -> list[TextRequest]:
    requests = []
    for number, instance in enumerate(convert(fields, VertexBody).instances):
        try:
            requests.append(_request({k: v for k, v in instance.items() if v is not None}))
        except ApiError as error:
            raise bad_field(f"instances[{number}]", error.message) from error
    return requests


def _request(fields: Json) -> TextRequest:
    if "messages" in fields:
        request = parse_request(CHAT, fields).request
        if request.sampling.n > 1:
            raise bad_field("n", "must be 1")
        return request
    if isinstance(given := fields.get("parameters", {}), dict):
        # Unlike TGI's other routes, this one samples by default.
        fields["parameters"] = given | {"do_sample": given.get("do_sample") is not False}
        if given.get("return_full_text"):
            raise bad_field("parameters.return_full_text", "is not supported on this route")
    return parse_generate(False, fields)[1]


async def predict(pipeline: Pipeline, requests: list[TextRequest], http: Request) -> Predictions:
    """Runs all requests at once. The first failure, or a client that hangs up, ends them all."""
    runs = [await pipeline.prepare(request) for request in requests]
    tasks = [asyncio.create_task(run.choices()) for run in runs]
    # The body has been read, so the only message still to come is the disconnection.
    answers, hang_up = asyncio.gather(*tasks), asyncio.ensure_future(http.receive())
    try:
        either: list[asyncio.Future[Any]] = [answers, hang_up]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not answers.done():
            raise ApiError(HUNG_UP, "The client hung up.")
        return Predictions([choice.text for (choice,) in answers.result()])
    finally:
        for task in (hang_up, *tasks):
            task.cancel()
        await asyncio.gather(answers, *tasks, return_exceptions=True)
