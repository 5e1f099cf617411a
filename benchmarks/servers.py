"""Runs a server for the length of a benchmark. Its log is shown only if it does not start."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import httpx

from baton.services.common.processes import free_port


@contextlib.contextmanager
def server(command: list[str], probe: str, start_seconds: float = 1800) -> Iterator[httpx.Client]:
    """Starts a server, and gives a client once the route `probe` answers."""
    port, deadline = free_port(), time.monotonic() + start_seconds
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    # Importing Baton sets this, and llama.cpp's threads must keep their own way of waiting.
    env = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    options = {"timeout": 600, "limits": httpx.Limits(max_connections=None), "trust_env": False}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as http,
    ):
        try:
            while not _answers(http, probe):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield http
        finally:
            process.terminate()
            process.wait(120)


def _answers(http: httpx.Client, route: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return http.get(route).is_success
    return False
