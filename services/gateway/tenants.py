"""Keeps the requests of different API keys apart, in the prefix cache and in the queues."""

from contextvars import ContextVar

from baton.proto.hashing import tagged_digest
from baton.services.common.keys import Tenant
from baton.services.gateway.errors import bad_field
from baton.services.gateway.request import ServingOptions

KEY_LABEL = "baton.key_label"  # where the ASGI scope has the label of the request's API key

_KEYLESS = Tenant()
# Set by the key's guard and read by the pipeline, so that no route can forget to pass it on.
current_tenant: ContextVar[Tenant] = ContextVar("tenant", default=_KEYLESS)


def apply_tenant(asked: ServingOptions) -> ServingOptions:
    """Checks the priority against the current API key, and salts the cache with its tenant."""
    tenant = current_tenant.get()
    if asked.priority < tenant.min_priority:
        raise bad_field("priority", f"must be at least {tenant.min_priority} with this API key")
    if not (tenant.cache or asked.cache_salt):
        return asked
    # The salt of a client without a key is hashed too, or it could imitate a tenant's.
    salt = tagged_digest(tenant=tenant.cache, salt=asked.cache_salt).hex()
    return ServingOptions(priority=asked.priority, cache_salt=salt)
