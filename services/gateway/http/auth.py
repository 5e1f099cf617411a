"""Authentication and cross-site checks. Each guard is a FastAPI dependency."""

import hashlib

from starlette.requests import Request

from baton.services.common.http_policy import SitePolicy, host_name, is_loopback
from baton.services.common.keys import Keys
from baton.services.gateway.errors import ApiError
from baton.services.gateway.tenants import KEY_LABEL, current_tenant


class Guards:
    def __init__(self, keys: Keys, sites: SitePolicy, listen_address: str) -> None:
        # Keys are looked up by digest, so that the lookup's timing reveals nothing about them.
        self._tenants = {_digest(key.encode()): tenant for key, tenant in keys.api.items()}
        self._admin = None if keys.admin is None else _digest(keys.admin.encode())
        self._sites, self._on_loopback = sites, is_loopback(listen_address)

    async def site(self, request: Request) -> None:
        """Refuses requests that another site's page made a browser send, unless they have a key."""
        if refusal := self._sites.refusal(request.headers.get):
            sent = _sent_keys(request)
            if not any(key in self._tenants or key == self._admin for key in sent):
                raise ApiError(403, refusal)

    async def user(self, request: Request) -> None:
        """Requires an API key if any is set, and makes its tenant the current one."""
        if not self._tenants:
            return
        for key in _sent_keys(request):
            if key in self._tenants:
                current_tenant.set(self._tenants[key])
                request.scope[KEY_LABEL] = self._tenants[key].label
                return
        raise _wrong_key("--api-key")

    async def admin(self, request: Request) -> None:
        """Requires the admin key. If no key of any kind is set, loopback requests pass."""
        if self._admin is not None:
            if self._admin not in _sent_keys(request):
                raise _wrong_key("--admin-key")
            request.scope[KEY_LABEL] = "#admin"
        elif self._tenants:
            raise ApiError(403, "Admin routes need --admin-key: the gateway has an API key.")
        elif not self._on_loopback:
            raise ApiError(403, "Admin routes need --admin-key: the gateway is not on loopback.")
        else:  # --allowed-origins and --allowed-hosts open only the API
            host = request.headers.get("host", "")
            own_origin = f"{request.scope['scheme']}://{host}"
            foreign = request.headers.get("origin", own_origin) != own_origin
            if foreign or not is_loopback(host_name(host)):
                raise ApiError(403, "Admin routes need --admin-key for another Host or Origin.")


def _sent_keys(request: Request) -> list[bytes]:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    sent = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    # Starlette read the headers' bytes as Latin-1.
    return [_digest(key.encode("latin-1").strip()) for key in sent]


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _wrong_key(flag: str) -> ApiError:
    message = f"Send the gateway's {flag} as `Authorization: Bearer KEY`."
    return ApiError(401, message, code="invalid_api_key")
