"""Pausing, sleeping and new weights, for the whole fleet. All are admin routes."""

import re
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from baton.proto import weights as ops
from baton.proto.errors import SetupError
from baton.services.gateway.api.schema_page import request_docs, response_docs
from baton.services.gateway.api.training.bodies import FromDisk, Init, Rpc, Transfer, UpdateInfo
from baton.services.gateway.errors import bad_field
from baton.services.gateway.http.bodies import read_struct
from baton.services.gateway.http.responses import json_response
from baton.services.router import Router

_MODES: dict[str, ops.PauseMode] = {"abort": "abort", "wait": "wait", "keep": "keep"}
_TAGS: dict[str, ops.MemoryTag] = {"weights": "weights", "kv_cache": "kv_cache"}
_LEVELS = {"0": 0, "1": 1, "2": 2}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}

_Choice = TypeVar("_Choice")


class Done(Struct):
    success: bool = True


class NewWeights(Done, kw_only=True):
    system_fingerprint: str
    workers: list[str]
    failed: dict[str, str]  # why each of the other workers does not serve them


class State(Struct):
    status: str


class IsPaused(Struct):
    is_paused: bool


class IsSleeping(Struct):
    is_sleeping: bool


class WorldSize(Struct):
    world_size: int


class ServerInfo(Struct):
    vllm_config: dict[str, Any]  # only what trainers read of it


def pause_routes(router: Router) -> APIRouter:
    routes, fleet = APIRouter(tags=["Training"]), router.weights

    @routes.post("/pause", **response_docs(State))
    async def pause(mode: str = "abort", clear_cache: str = "true") -> Response:
        clears = _one_of("clear_cache", clear_cache, _BOOLEANS)
        await fleet.pause(_one_of("mode", mode, _MODES), clears)
        return json_response(State("paused"))

    @routes.post("/resume", **response_docs(State))
    async def resume() -> Response:
        await fleet.resume()
        return json_response(State("resumed"))

    @routes.get("/is_paused", **response_docs(IsPaused))
    async def is_paused() -> Response:
        return json_response(IsPaused(fleet.is_paused))

    @routes.post("/sleep", **response_docs(State))
    async def sleep(level: str = "1", mode: str = "abort") -> Response:
        await fleet.run(ops.Sleep(_one_of("level", level, _LEVELS), _one_of("mode", mode, _MODES)))
        return json_response(State("sleeping"))

    @routes.post("/wake_up", **response_docs(State))
    async def wake_up(request: Request) -> Response:
        tags = request.query_params.getlist("tags") or _TAGS
        await fleet.run(ops.Wake(tuple(_one_of("tags", tag, _TAGS) for tag in tags)))
        return json_response(State("sleeping" if fleet.is_asleep else "awake"))

    @routes.get("/is_sleeping", **response_docs(IsSleeping))
    async def is_sleeping() -> Response:
        return json_response(IsSleeping(fleet.is_asleep))

    @routes.post("/reset_prefix_cache", **response_docs(Done))
    @routes.post("/reset_encoder_cache", **response_docs(Done))
    async def reset_caches() -> Response:
        await router.broadcast_command("reset-prefix-cache")
        return json_response(Done())

    return routes


def update_routes(router: Router, vllm_version: str | None) -> APIRouter:
    """The routes that update weights. `vllm_version` is the trainer's, if the operator named it."""
    if vllm_version and not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}", vllm_version):
        raise SetupError(f"--trainer-vllm-version takes numbers such as 0.35, not {vllm_version!r}")
    routes, fleet = APIRouter(tags=["Training"]), router.weights

    async def roll_out(path: str, mode: ops.PauseMode = "wait") -> Response:
        done = await fleet.update(path, mode)
        name = f"fp_{done.weights[:16]}"
        return json_response(
            NewWeights(system_fingerprint=name, workers=done.workers, failed=done.failed)
        )

    async def transfer(info: UpdateInfo) -> Response:
        await fleet.transfer(info.operation())
        return json_response(Done())

    @routes.post("/update_weights_from_disk", **request_docs(FromDisk, answer=NewWeights))
    async def update_weights_from_disk(request: Request) -> Response:
        body = await read_struct(request, FromDisk)
        return await roll_out(body.model_path, "abort" if body.abort_all_requests else "wait")

    @routes.get("/get_world_size", **response_docs(WorldSize))
    async def get_world_size() -> Response:
        return json_response(WorldSize(fleet.world_size))

    @routes.get("/server_info", **response_docs(ServerInfo))
    async def server_info() -> Response:
        rank, *_ = next(iter((await fleet.describe()).values()))
        lora = {"max_loras": rank.max_loras, "max_lora_rank": rank.max_lora_rank}
        config = {
            "model_config": {"dtype": rank.dtype, "quantization": rank.quantization},
            "weight_transfer_config": {"backend": "nccl" if rank.card else "gloo"},
            "parallel_config": {"data_parallel_size": 1},  # a command reaches every worker
            "lora_config": lora if rank.max_loras else None,
        }
        return json_response(ServerInfo(config))

    @routes.post("/init_weight_transfer_engine", **request_docs(Init, answer=Done))
    async def init_weight_transfer_engine(request: Request) -> Response:
        if terms := (await read_struct(request, Init)).init_info.operation(vllm_version):
            await fleet.join(terms)
        return json_response(Done())

    @routes.post("/shutdown_weight_transfer_engine", **response_docs(Done))
    async def shutdown_weight_transfer_engine() -> Response:
        await fleet.run(ops.Discard(leaves_group=True))
        return json_response(Done())

    @routes.post("/start_weight_update", **response_docs(Done))
    async def start_weight_update() -> Response:
        await fleet.run(ops.Begin())
        return json_response(Done())

    @routes.post("/update_weights", **request_docs(Transfer, answer=Done))
    async def update_weights(request: Request) -> Response:
        return await transfer((await read_struct(request, Transfer)).update_info)

    @routes.post("/finish_weight_update", **response_docs(NewWeights))
    async def finish_weight_update() -> Response:
        return await roll_out("")

    @routes.post("/collective_rpc", **request_docs(Rpc, answer=Done))
    async def collective_rpc(request: Request) -> Response:
        body = await read_struct(request, Rpc)
        if body.method == "skyrl_start_weight_update":
            return await start_weight_update()
        if body.method == "skyrl_finish_weight_update":
            return await finish_weight_update()
        if not (body.kwargs and body.kwargs.update_info):
            raise bad_field("kwargs", "needs update_info")
        return await transfer(body.kwargs.update_info)

    return routes


def _one_of(parameter: str, value: str, choices: dict[str, _Choice]) -> _Choice:
    if value.lower() not in choices:
        raise bad_field(parameter, f"must be one of {', '.join(choices)}")
    return choices[value.lower()]
