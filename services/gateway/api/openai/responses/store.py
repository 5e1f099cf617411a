"""Stored responses. Each is an object with two parts: `response` and `input`, both JSON.

`input` holds the whole conversation, so a response does not need those that came before it.
"""

from typing import Literal

import msgspec
from msgspec import Struct, structs

from baton.proto.errors import SetupError
from baton.services.common.settings import ClusterSettings, GatewaySettings
from baton.services.gateway.api.messages import MAX_MESSAGES
from baton.services.gateway.api.openai.responses.items import Item
from baton.services.gateway.api.openai.responses.request import Turn
from baton.services.gateway.api.openai.responses.types import ModelResponse, response_of_item
from baton.services.gateway.errors import ApiError, bad_field
from baton.services.gateway.http.bodies import MAX_BODY_BYTES
from baton.services.gateway.offload import offload
from baton.services.gateway.storage.objects import ObjectStore

MAX_HOURS = 365 * 24

Part = Literal["response", "input"]


class _Output(Struct):
    output: list[Item]


class ResponseStore:
    def __init__(self, cluster: ClusterSettings, settings: GatewaySettings) -> None:
        if not 0 <= settings.response_store_hours <= MAX_HOURS:
            raise SetupError(f"--response-store-hours must be from 0 to {MAX_HOURS}")
        seconds, capacity = settings.response_store_hours * 3600, settings.response_store_mb * 2**20
        self.enabled = seconds > 0 and capacity > 0
        self.objects = ObjectStore(cluster, "responses", seconds, capacity)

    async def save(self, turn: Turn, response: ModelResponse, body_size: int) -> None:
        """Stores `response`. If that fails, the client still gets it, with `store: false`."""

        def encode() -> dict[str, bytes]:
            items = [
                item if item.id else structs.replace(item, id=f"in_{response.id[5:21]}_{number}")
                for number, item in enumerate([*turn.earlier, *turn.items])
            ]
            return {"response": msgspec.json.encode(response), "input": msgspec.json.encode(items)}

        parts = await offload(encode, body_size)
        response.store = sum(map(len, parts.values())) <= MAX_BODY_BYTES
        try:
            if response.store:
                await self.objects.put(response.id, parts)
        except ApiError:
            response.store = False

    async def load(self, turn: Turn) -> int:
        """Gives `turn` its previous response and the items that it names. Returns their size."""
        size = 0
        if (previous := turn.body.previous_response_id) is not None:
            asked, answered = await self.read(previous, "input"), await self.read(previous)
            if not (asked and answered):
                raise not_stored(400, previous, "previous_response_id")
            turn.earlier = await decode_input(asked) + await _decode_output(answered)
            size = len(asked) + len(answered)
        if len(turn.earlier) + len(turn.items) > MAX_MESSAGES:
            raise bad_field("input", f"a conversation may have {MAX_MESSAGES} items at most")
        known: dict[str, Item] = {}
        for number, item in enumerate(turn.items):
            if item.type != "item_reference":
                continue
            if item.id not in known and (data := await self.read(response_of_item(item.id))):
                known |= {each.id: each for each in await _decode_output(data)}
                size += len(data)
            if item.id not in known:
                raise not_stored(400, item.id, f"input[{number}].id")
            turn.items[number] = known[item.id]
            size += len(msgspec.json.encode(known[item.id]))  # one may be named many times
            if size > 2 * MAX_BODY_BYTES:
                raise bad_field("input", f"may refer to {2 * MAX_BODY_BYTES} stored bytes at most")
        return size

    async def read(self, response_id: str, part: Part = "response") -> bytes | None:
        return await self.objects.get(response_id, part)


async def decode_input(data: bytes) -> list[Item]:
    return await offload(lambda: msgspec.json.decode(data, type=list[Item]), len(data))


async def _decode_output(data: bytes) -> list[Item]:
    return await offload(lambda: msgspec.json.decode(data, type=_Output).output, len(data))


def not_stored(status: int, name: str, param: str | None = None) -> ApiError:
    message = (
        f"{name[:200]!r} is not stored for this API key. It may have expired, or have been made "
        "with `store: false` or by a gateway that stores nothing."
    )
    code = "previous_response_not_found" if param == "previous_response_id" else None
    return ApiError(status, message, param=param, code=code)
