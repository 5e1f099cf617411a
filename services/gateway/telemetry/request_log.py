"""Records each finished request: a log line, metrics, and spans if they are on."""

import logging
import re
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import msgspec
from msgspec import UNSET, UnsetType
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.services.gateway.errors import HUNG_UP, ApiError, as_api_error
from baton.services.gateway.telemetry.metrics import Metrics
from baton.services.gateway.telemetry.records import RequestRecord, RequestTrace
from baton.services.gateway.tenants import KEY_LABEL

# Keys in the ASGI scope: a request's `Run`, and the `ApiError` that ended it.
RUN, FAILURE = "baton.run", "baton.failure"
RECENT_REQUESTS = 256
MAX_CLIENT_ID = 128

# Exports spans from a record and the request's headers, and returns their trace id.
WriteSpans = Callable[[RequestRecord, Headers], str]

# Set as soon as a request has named its model, so that a refusal counts for that model too.
current_model: ContextVar[str | None] = ContextVar("model", default=None)

# Why a request failed, if its error has no code of its own.
_CAUSES = {
    403: "forbidden",
    404: "not_found",
    408: "timeout",
    413: "too_large",
    429: "overloaded",
    HUNG_UP: "hung_up",
    500: "internal_error",
    503: "unavailable",
}
_QUOTES_NOTHING = (408, 429, 503)  # the statuses whose messages may be logged
_FIELD_NAME = re.compile(r"[a-z_]{1,40}")  # what follows in a field's path may be a client's text

_log = logging.getLogger(__name__)


class LoggedRun(Protocol):
    """What the log reads of a `Run`."""

    def trace(self) -> RequestTrace: ...


class RequestLog:
    """Logs requests and keeps the latest. No record quotes a client's text or key."""

    def __init__(self, metrics: Metrics, spans: WriteSpans | None) -> None:
        self.recent: deque[RequestRecord] = deque(maxlen=RECENT_REQUESTS)
        self._metrics, self._spans = metrics, spans

    def add(self, scope: Scope, status: int, seconds: float) -> None:
        # The label is the route's pattern and not the path, so that clients cannot add series.
        route = getattr(scope.get("route"), "path", "other")
        run: LoggedRun | None = scope.get(RUN)
        model = current_model.get()
        metrics = self._metrics.of(model) if model else self._metrics.base
        failure: ApiError | None = scope.get(FAILURE)
        status = failure.status if failure else status  # a stream says 200 however it ends
        metrics.count_http(route, status)
        if scope.get("method") != "POST":
            return
        traced: dict[str, Any] = {"seconds": {}}
        if run is not None:
            metrics.count_run(trace := run.trace())
            traced = msgspec.structs.asdict(trace)
        record = RequestRecord(route=route, status=status, ended=round(time.time(), 6), **traced)
        record.seconds["total"] = round(seconds, 6)
        record.model, record.key = model or UNSET, scope.get(KEY_LABEL, UNSET)
        if status >= 400:
            record.error, record.detail = _cause(failure or ApiError(status, ""))
        headers = Headers(scope=scope)
        if client_id := headers.get("x-request-id"):
            record.client_id = client_id[:MAX_CLIENT_ID].encode("unicode_escape").decode()
        if self._spans:
            record.trace_id = self._spans(record, headers)
        self.recent.append(record)
        _log.info("request %s", msgspec.json.encode(record).decode())


def _cause(failure: ApiError) -> tuple[str, str | UnsetType]:
    name = failure.code or _CAUSES.get(failure.status, "invalid_request")
    if failure.status in _QUOTES_NOTHING:
        return name, failure.message or UNSET
    field = _FIELD_NAME.match(failure.param or "")
    return name, field[0] if field else UNSET


class RequestLogMiddleware:
    """ASGI middleware that adds each request to the log when it ends."""

    def __init__(self, app: ASGIApp, request_log: RequestLog) -> None:
        self._app = app
        self._request_log = request_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, start = None, time.monotonic()
        current_model.set(None)  # a pipelined request inherits the context of the one before it

        async def send_and_keep_status(message: Message) -> None:
            nonlocal status
            status = status or message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_keep_status)
        except Exception as error:
            scope[FAILURE] = as_api_error(error)
            raise
        finally:
            self._request_log.add(scope, status or HUNG_UP, time.monotonic() - start)
