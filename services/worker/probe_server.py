"""A worker's own HTTP port, for Kubernetes and Prometheus. It answers while the model loads."""

import contextlib
import io
import re
import socket
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from msgspec.structs import replace
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)

from baton.proto.control import Status
from baton.proto.directory import WorkerInfo
from baton.proto.errors import SetupError
from baton.services.common.http_policy import HEAD_SECONDS, MAX_HEAD_BYTES, SitePolicy
from baton.services.common.worker_metrics import WorkerCollector
from baton.services.common.worker_snapshot import WorkerSnapshot


class ProbeServer(ThreadingHTTPServer):
    """Serves /health, /ready and /metrics on --probe-port, from threads of its own."""

    def __init__(self, host: str, port: int, model: str) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise SetupError(f"cannot listen on {host}, --probe-port {port}: {error}") from error
        self.sites = SitePolicy(self.socket.getsockname()[0])
        self._worker: tuple[WorkerInfo, Callable[[], Status]] | None = None
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(WorkerCollector(model, self.snapshots))
        threading.Thread(target=self.serve_forever, args=[60], daemon=True).start()

    def watch(self, info: WorkerInfo, status: Callable[[], Status]) -> None:
        """Starts reporting on the worker, which has loaded its model."""
        self._worker = info, status

    def snapshots(self) -> list[WorkerSnapshot]:
        """This worker's snapshot, in a list that is empty while the model loads."""
        if self._worker is None:
            return []
        info, status = self._worker[0], self._worker[1]()
        return [
            WorkerSnapshot(replace(info, role=status.role or info.role), status.state, status.load)
        ]


class _Handler(BaseHTTPRequestHandler):
    server: ProbeServer
    timeout = 5

    def handle(self) -> None:
        """Reads all headers under one deadline, since `timeout` only limits each single read."""
        head, deadline = b"", time.monotonic() + HEAD_SECONDS
        with contextlib.suppress(OSError):  # a timeout, or a client that has left
            while not re.search(rb"\n\r?\n", head):
                left = deadline - time.monotonic()
                if left <= 0 or len(head) >= MAX_HEAD_BYTES:
                    return
                self.connection.settimeout(left)
                if not (data := self.connection.recv(MAX_HEAD_BYTES - len(head))):
                    return
                head += data
            self.connection.settimeout(self.timeout)
            self.rfile.close()
            self.rfile = io.BytesIO(head)
            self.handle_one_request()

    def do_GET(self) -> None:
        state = next((each.state for each in self.server.snapshots()), "loading")
        good = {"/health": state != "stalled", "/ready": state == "ready"}
        if self.server.sites.refusal(self.headers.get):
            self._answer(403, b"{}")
        elif (path := self.path.partition("?")[0]) == "/metrics":
            self._answer(200, generate_latest(self.server.registry), CONTENT_TYPE_LATEST)
        elif path in good:
            self._answer(200 if good[path] else 503, b'{"status":"%s"}' % state.encode())
        else:
            self._answer(404, b"{}")

    def _answer(self, code: int, body: bytes, kind: str = "application/json") -> None:
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object, **__: object) -> None:
        pass
