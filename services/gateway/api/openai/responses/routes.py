"""The routes that make a response, and those that read and delete a stored one."""

from functools import partial
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from baton.services.gateway.api.messages import ContentPart
from baton.services.gateway.api.openai.responses.items import Item
from baton.services.gateway.api.openai.responses.output import ResponsesFormatter
from baton.services.gateway.api.openai.responses.request import FIELDS, read_turn
from baton.services.gateway.api.openai.responses.store import (
    Part,
    ResponseStore,
    decode_input,
    not_stored,
)
from baton.services.gateway.api.openai.responses.types import RESPONSE_EVENTS, ModelResponse
from baton.services.gateway.api.schema_page import query_docs, request_docs, response_docs
from baton.services.gateway.api.streaming import GenerationResponse
from baton.services.gateway.errors import bad_field
from baton.services.gateway.http.bodies import BODY_SIZE, INLINE_BODY_BYTES, convert_text, read_body
from baton.services.gateway.http.responses import json_response
from baton.services.gateway.offload import offload
from baton.services.gateway.pipeline import Pipeline
from baton.services.gateway.request import Json

# The fields that clients require of a listed item, but that a stored one omits if they are empty.
_REQUIRED = {
    "message": ("role",),
    "reasoning": ("summary",),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "tool_search_output": ("tools",),
}


class Deleted(Struct):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


class Page(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class ItemList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[Json]
    first_id: str | None
    last_id: str | None
    has_more: bool


def responses_routes(pipeline: Pipeline, store: ResponseStore) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"], prefix="/v1/responses")

    async def read(response_id: str, part: Part) -> bytes:
        if (data := await store.read(response_id, part)) is None:
            raise not_stored(404, response_id)
        return data

    @routes.post("", **request_docs(FIELDS, answer=ModelResponse, events=RESPONSE_EVENTS))
    async def responses(request: Request) -> Response:
        turn = await read_body(request, read_turn)
        turn.body.store &= store.enabled
        size = request.scope[BODY_SIZE] + await store.load(turn)
        parsed = turn.request() if size <= INLINE_BODY_BYTES else await offload(turn.request, size)
        run = await pipeline.prepare(parsed)
        formatter = ResponsesFormatter(run, turn)

        async def save() -> None:
            await store.save(turn, formatter.final_response, size)

        before_end = save if turn.body.store else None
        return GenerationResponse(run, formatter, stream=turn.body.stream, before_end=before_end)

    @routes.get("/{response_id}", **response_docs(ModelResponse))
    async def stored_response(request: Request, response_id: str) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise bad_field("stream", "is not supported for a stored response")
        return Response(await read(response_id, "response"), media_type="application/json")

    @routes.delete("/{response_id}", **response_docs(Deleted))
    async def delete_response(response_id: str) -> Response:
        if not await store.objects.delete(response_id):
            raise not_stored(404, response_id)
        return json_response(Deleted(response_id))

    @routes.get("/{response_id}/input_items", **query_docs(Page, answer=ItemList))
    async def input_items(request: Request, response_id: str) -> Response:
        page = convert_text(request.query_params, Page)
        data = await read(response_id, "input")
        return await offload(partial(_list_items, await decode_input(data), page), len(data))

    return routes


def _list_items(items: list[Item], page: Page) -> Response:
    items = items if page.order == "asc" else items[::-1]
    if page.after is not None:
        # A client may have used an id twice. Going on from the last one always makes progress.
        positions = {item.id: number for number, item in enumerate(items)}
        if page.after not in positions:
            raise bad_field("after", "is not the id of an input item")
        items = items[positions[page.after] + 1 :]
    shown = items[: page.limit]
    first, last = (shown[0].id, shown[-1].id) if shown else (None, None)
    data, more = list(map(_listed, shown)), len(items) > page.limit
    return json_response(ItemList(data=data, first_id=first, last_id=last, has_more=more))


def _listed(item: Item) -> Json:
    """`item` as OpenAI lists it, in which a message's content is always a list of parts."""
    required = {name: getattr(item, name) for name in ("type", *_REQUIRED.get(item.type, ()))}
    listed: Json = required | {"status": "completed"} | msgspec.to_builtins(item)
    if item.type == "message":
        content = item.content or ""
        parts = [ContentPart("text", content)] if isinstance(content, str) else content
        as_text: Json = {"type": "input_text"}
        if item.role == "assistant":
            as_text = {"type": "output_text", "annotations": []}
        listed["content"] = [_listed_part(part, as_text) for part in parts]
    return listed


def _listed_part(part: ContentPart, as_text: Json) -> Json:
    if part.text is not None:
        return as_text | {"text": part.text}
    media: Json = msgspec.to_builtins(part)
    return {"detail": "auto"} | media if part.type == "input_image" else media
