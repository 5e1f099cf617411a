"""What is left of a request when it ends: a log line, counts, and perhaps spans."""

import logging
import time
from collections import deque
from collections.abc import Callable

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.services.gateway.errors import HUNG_UP
from baton.services.gateway.pipeline import Run
from baton.services.gateway.request import Json
from baton.services.gateway.telemetry.metrics import Metrics

FORMAT_VERSION = 1  # of a record, which operators keep in their logs
RUN = "baton.run"  # its key in the ASGI scope
RECENT_REQUESTS = 256
MAX_CLIENT_ID = 128

# Takes a record and the request's headers, and gives the id of the trace that it joined.
SpanWriter = Callable[[Json, Headers], str]

_log = logging.getLogger(__name__)


class Journal:
    """No record holds any text of a prompt or an answer, or an error message that could."""

    def __init__(self, metrics: Metrics, spans: SpanWriter | None) -> None:
        self.recent: deque[Json] = deque(maxlen=RECENT_REQUESTS)
        self._metrics, self._spans = metrics, spans

    def note(self, scope: Scope, status: int, seconds: float) -> None:
        # Routes go by their pattern, so clients cannot add labels.
        route = getattr(scope.get("route"), "path", "other")
        run: Run | None = scope.get(RUN)
        metrics = run.metrics if run else self._metrics.base
        if run and run.failed_with:  # a stream's header says 200 however it ends
            status = run.failed_with
        metrics.count_http(route, status)
        if scope.get("method") != "POST":
            return
        record: Json = {"version": FORMAT_VERSION, "route": route, "status": status, "seconds": {}}
        if run is not None:
            record |= run.summary()
            metrics.count_run(record)
        record["seconds"]["total"] = round(seconds, 6)
        record["ended"] = round(time.time(), 6)
        headers = Headers(scope=scope)
        if client_id := headers.get("x-request-id"):
            record["client_id"] = client_id[:MAX_CLIENT_ID].encode("unicode_escape").decode()
        if self._spans:
            record["trace_id"] = self._spans(record, headers)
        self.recent.append(record)
        _log.info("request %s", msgspec.json.encode(record).decode())


class KeepJournal:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, journal: Journal) -> None:
        self._app = app
        self._journal = journal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, start = None, time.monotonic()

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = status or message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except Exception:
            status = 500
            raise
        finally:
            self._journal.note(scope, status or HUNG_UP, time.monotonic() - start)
