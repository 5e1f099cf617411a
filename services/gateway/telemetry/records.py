"""What is reported about one request. No field holds text of its prompt or its reply."""

from msgspec import UNSET, Struct, UnsetType

FORMAT_VERSION = 1  # of `RequestRecord`, which operators keep in their logs


class RequestTrace(Struct, kw_only=True):
    """Which workers served a request, and the seconds that each stage took."""

    id: str
    workers: list[str]  # all that were given work, in order
    worker: str | None  # the one that streamed the first token
    source: str | None  # the one that computed the prompt for it
    lender: str | None  # the one from which a cached prefix was fetched
    reason: str | None  # why the router chose them
    failovers: int
    migrations: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    seconds: dict[str, float]


class RequestRecord(Struct, kw_only=True):
    """One line of the request log. It has a trace's fields if the request passed its checks."""

    version: int = FORMAT_VERSION
    route: str
    status: int
    error: str | UnsetType = UNSET  # why it failed, as a name
    detail: str | UnsetType = UNSET  # the field at fault, or a message that quotes no input
    model: str | UnsetType = UNSET
    key: str | UnsetType = UNSET  # the label of its API key
    seconds: dict[str, float]
    id: str | UnsetType = UNSET
    workers: list[str] | UnsetType = UNSET
    worker: str | UnsetType | None = UNSET
    source: str | UnsetType | None = UNSET
    lender: str | UnsetType | None = UNSET
    reason: str | UnsetType | None = UNSET
    failovers: int | UnsetType = UNSET
    migrations: int | UnsetType = UNSET
    prompt_tokens: int | UnsetType = UNSET
    cached_tokens: int | UnsetType = UNSET
    completion_tokens: int | UnsetType = UNSET
    ended: float  # Unix time
    client_id: str | UnsetType = UNSET  # the request's X-Request-Id
    trace_id: str | UnsetType = UNSET  # of its OpenTelemetry spans
