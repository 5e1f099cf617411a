"""vLLM's routes for loading and unloading an adapter."""

import asyncio
from collections.abc import Collection

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import Struct

from baton.models.lora.files import resolve_adapter
from baton.proto.errors import SetupError
from baton.services.gateway.adapters.names import UNNAMED, Name, Source
from baton.services.gateway.adapters.registry import AdapterRegistry
from baton.services.gateway.api.schema_page import request_docs
from baton.services.gateway.errors import bad_field
from baton.services.gateway.http.bodies import read_struct


class Unload(Struct):
    lora_name: Name


class Load(Unload):
    lora_path: Source
    revision: Name | None = None
    load_inplace: bool = False


def adapter_routes(registry: AdapterRegistry, model_names: Collection[str]) -> APIRouter:
    routes = APIRouter(tags=["Operations"], default_response_class=PlainTextResponse)

    @routes.post("/v1/load_lora_adapter", **request_docs(Load, answer=None))
    async def load_lora_adapter(request: Request) -> Response:
        body = await read_struct(request, Load)
        if body.lora_name in (*model_names, *UNNAMED):
            raise bad_field("lora_name", f"{body.lora_name!r} stands for the model itself")
        try:
            adapter = await asyncio.to_thread(resolve_adapter, body.lora_path, body.revision)
        except SetupError as error:
            raise bad_field("lora_path", str(error)) from error
        await registry.load(body.lora_name, adapter, replace=body.load_inplace)
        return PlainTextResponse(f"Success: {body.lora_name} is loaded.")

    @routes.post("/v1/unload_lora_adapter", **request_docs(Unload, answer=None))
    async def unload_lora_adapter(request: Request) -> Response:
        body = await read_struct(request, Unload)
        await registry.unload(body.lora_name)
        return PlainTextResponse(f"Success: {body.lora_name} is unloaded.")

    return routes
