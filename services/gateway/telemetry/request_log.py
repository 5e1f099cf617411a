"""Records each finished request: a log line, metrics, and spans if they are on."""

import logging
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.services.gateway.errors import HUNG_UP
from baton.services.gateway.telemetry.metrics import Metrics, ModelMetrics
from baton.services.gateway.telemetry.records import RequestRecord, RequestTrace

RUN = "baton.run"  # the key of a request's `Run` in the ASGI scope
RECENT_REQUESTS = 256
MAX_CLIENT_ID = 128

# Exports spans from a record and the request's headers, and returns their trace id.
WriteSpans = Callable[[RequestRecord, Headers], str]

# Set as soon as a request has named its model, so that a refusal counts for that model too.
current_metrics: ContextVar[ModelMetrics | None] = ContextVar("metrics", default=None)

_log = logging.getLogger(__name__)


class LoggedRun(Protocol):
    """What the log reads of a `Run`."""

    failed_with: int | None

    def trace(self) -> RequestTrace: ...


class RequestLog:
    """Logs requests and keeps the latest. Records omit error messages, which may quote text."""

    def __init__(self, metrics: Metrics, spans: WriteSpans | None) -> None:
        self.recent: deque[RequestRecord] = deque(maxlen=RECENT_REQUESTS)
        self._metrics, self._spans = metrics, spans

    def add(self, scope: Scope, status: int, seconds: float) -> None:
        # The label is the route's pattern and not the path, so that clients cannot add series.
        route = getattr(scope.get("route"), "path", "other")
        run: LoggedRun | None = scope.get(RUN)
        metrics = current_metrics.get() or self._metrics.base
        if run and run.failed_with:  # a stream's header says 200 however it ends
            status = run.failed_with
        metrics.count_http(route, status)
        if scope.get("method") != "POST":
            return
        traced: dict[str, Any] = {"seconds": {}}
        if run is not None:
            metrics.count_run(trace := run.trace())
            traced = msgspec.structs.asdict(trace)
        record = RequestRecord(route=route, status=status, ended=round(time.time(), 6), **traced)
        record.seconds["total"] = round(seconds, 6)
        headers = Headers(scope=scope)
        if client_id := headers.get("x-request-id"):
            record.client_id = client_id[:MAX_CLIENT_ID].encode("unicode_escape").decode()
        if self._spans:
            record.trace_id = self._spans(record, headers)
        self.recent.append(record)
        _log.info("request %s", msgspec.json.encode(record).decode())


class RequestLogMiddleware:
    """ASGI middleware that adds each request to the log when it ends."""

    def __init__(self, app: ASGIApp, request_log: RequestLog) -> None:
        self._app = app
        self._request_log = request_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, start = None, time.monotonic()
        current_metrics.set(None)  # a pipelined request inherits the context of the one before it

        async def send_and_keep_status(message: Message) -> None:
            nonlocal status
            status = status or message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_keep_status)
        except Exception:
            status = 500
            raise
        finally:
            self._request_log.add(scope, status or HUNG_UP, time.monotonic() - start)
