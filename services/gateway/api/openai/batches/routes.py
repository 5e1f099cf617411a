"""The routes of /v1/files and /v1/batches."""

from collections.abc import AsyncIterator
from typing import Annotated, Generic, Literal, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct
from starlette.responses import StreamingResponse

from baton.services.gateway.api.openai.batches.lines import Endpoint
from baton.services.gateway.api.openai.batches.runner import BatchRunner
from baton.services.gateway.api.schema_page import (
    form_docs,
    query_docs,
    request_docs,
    response_docs,
)
from baton.services.gateway.http.bodies import convert_text, read_struct
from baton.services.gateway.http.responses import json_response
from baton.services.gateway.http.uploads import UPLOAD_SECONDS, read_upload
from baton.services.gateway.storage.batches import Batch
from baton.services.gateway.storage.files import (
    FILE_PREFIX,
    LIFETIME_SECONDS,
    FileInfo,
    FileObject,
    Item,
    file_object,
)

_Listed = TypeVar("_Listed", FileObject, Batch)
Lifetime = Annotated[int, Meta(ge=3600, le=LIFETIME_SECONDS)]
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class UploadFields(Struct):
    purpose: Literal["batch"]
    seconds: Lifetime = msgspec.field(default=LIFETIME_SECONDS, name="expires_after[seconds]")
    anchor: Literal["created_at"] = msgspec.field(
        default="created_at", name="expires_after[anchor]"
    )


class ExpiresAfter(Struct, frozen=True):
    seconds: Lifetime
    anchor: Literal["created_at"] = "created_at"


class BatchBody(Struct):
    input_file_id: str
    endpoint: Endpoint
    completion_window: Literal["24h"] = "24h"
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter | None = None


class FileQuery(Struct):
    after: str = ""
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str = ""


class BatchQuery(Struct):
    after: str = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class Page(Struct, Generic[_Listed], kw_only=True):
    object: Literal["list"] = "list"
    data: list[_Listed]
    first_id: str | None
    last_id: str | None
    has_more: bool


class Deleted(Struct, kw_only=True):
    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


def _page(data: list[_Listed], has_more: bool) -> Response:
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    return json_response(Page(data=data, first_id=first, last_id=last, has_more=has_more))


def batch_routes(runner: BatchRunner) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"])
    batches, files = runner.store, runner.store.files

    @routes.post("/v1/files", **form_docs(UploadFields, answer=FileObject))
    async def upload_file(request: Request) -> Response:
        async with files.upload(UPLOAD_SECONDS + 10) as upload:
            filename, given = await read_upload(request, upload.write)
            fields = convert_text(given, UploadFields)
            return json_response(await upload.publish(FileInfo(filename, "batch"), fields.seconds))

    @routes.get("/v1/files", **query_docs(FileQuery, answer=Page[FileObject]))
    async def list_files(request: Request) -> Response:
        query = convert_text(request.query_params, FileQuery)

        def wanted(item: Item) -> FileObject | None:
            file = file_object(item)
            return file if query.purpose in ("", file.purpose) else None

        ascending = query.order == "asc"
        return _page(
            *await files.page(FILE_PREFIX, wanted, query.after, query.limit, ascending=ascending)
        )

    @routes.get("/v1/files/{file_id}", **response_docs(FileObject))
    async def retrieve_file(file_id: str) -> Response:
        return json_response(file_object(await files.item(FILE_PREFIX, file_id)))

    @routes.get("/v1/files/{file_id}/content", response_class=StreamingResponse)
    async def file_content(file_id: str) -> Response:
        file = await files.item(FILE_PREFIX, file_id)
        first = await files.chunk(file_id, 0)  # before the headers, so that it can still be a 404

        async def chunks() -> AsyncIterator[bytes]:
            yield first
            for index in range(1, file.number("chunks")):
                yield await files.chunk(file_id, index)

        headers = {"Content-Length": str(file.number("bytes")), "X-Content-Type-Options": "nosniff"}
        return StreamingResponse(chunks(), headers=headers, media_type="application/octet-stream")

    @routes.delete("/v1/files/{file_id}", **response_docs(Deleted))
    async def delete_file(file_id: str) -> Response:
        await files.item(FILE_PREFIX, file_id)
        await files.delete(file_id)
        return json_response(Deleted(id=file_id))

    @routes.post("/v1/batches", **request_docs(BatchBody, answer=Batch))
    async def create_batch(request: Request) -> Response:
        body = await read_struct(request, BatchBody)
        seconds = (body.output_expires_after or ExpiresAfter(LIFETIME_SECONDS)).seconds
        batch = await batches.create(body.input_file_id, body.endpoint, body.metadata, seconds)
        runner.wake()
        return json_response(batch)

    @routes.get("/v1/batches", **query_docs(BatchQuery, answer=Page[Batch]))
    async def list_batches(request: Request) -> Response:
        query = convert_text(request.query_params, BatchQuery)
        return _page(*await batches.page(query.after, query.limit))

    @routes.get("/v1/batches/{batch_id}", **response_docs(Batch))
    async def retrieve_batch(batch_id: str) -> Response:
        return json_response(await batches.get(batch_id))

    @routes.post("/v1/batches/{batch_id}/cancel", **response_docs(Batch))
    async def cancel_batch(batch_id: str) -> Response:
        return json_response(await batches.cancel(batch_id))

    return routes
