"""Who may call a route. Each guard is a FastAPI dependency."""

import hmac
import ipaddress
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from starlette.requests import Request

from baton.services.gateway.errors import ApiError

Guard = Callable[[Request], Awaitable[None]]


def key_guard(key: str | None, flag: str) -> Guard:
    async def guard(request: Request) -> None:
        if key is None:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        sent = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        # Starlette read the headers' bytes as Latin-1.
        if not any(hmac.compare_digest(k.strip().encode("latin-1"), key.encode()) for k in sent):
            message = f"Send the gateway's {flag} as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    return guard


def admin_guard(key: str | None, listen_address: str) -> Guard:
    if key is not None:
        return key_guard(key, "--admin-key")
    local_only = _is_loopback(listen_address)

    async def guard(request: Request) -> None:
        if not local_only:
            raise ApiError(403, "Admin routes need --admin-key: the gateway is not on loopback.")
        # A web page can reach loopback too. It then sends its Origin or, if it has pointed its
        # own domain at 127.0.0.1, that domain as Host.
        own_origin = f"{request.scope['scheme']}://{request.headers.get('host', '')}"
        if request.headers.get("origin", own_origin) != own_origin or not _is_local(own_origin):
            raise ApiError(403, "Admin routes need --admin-key for another Host or Origin.")

    return guard


def _is_local(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or _is_loopback(host)
    except ValueError:
        return False


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
