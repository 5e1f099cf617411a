"""Limits on a request's headers, at a gateway's port and at a worker's probe port."""

import contextlib
import select
import socket
import threading
import time

import httpx
import psutil
import pytest

from baton.services.worker.probe_server import ProbeServer
from tests.support.cluster import wait_for

GET = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
CHUNKED = POST + b"Authorization: Bearer user-key\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture(scope="module")
def probe_url():
    with ProbeServer("127.0.0.1", 0, "model") as probes:
        yield f"http://127.0.0.1:{probes.server_port}"
        # Its thread would spin on the closed socket, and sleeps until it has a client.
        stopping = threading.Thread(target=probes.shutdown)
        stopping.start()
        while stopping.is_alive():
            socket.create_connection(probes.server_address).close()
            stopping.join(0.1)


def connect(url):
    return socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=10)


@pytest.mark.parametrize(
    ("start", "more"),
    [
        (b"GET /", b"a"),
        (GET + b"X: ", b"a"),
        (GET, b"X: a\r\n"),
        (CHUNKED + b"0\r\n", b"X: a\r\n"),
        (b"", GET + b"\r\n"),
    ],
    ids=["path", "one header", "many headers", "trailers", "pipelined requests"],
)
def test_endless_headers_are_cut_off(scripted, start, more):
    with connect(scripted.url) as client, pytest.raises(ConnectionError):
        client.sendall(start + more * (2**25 // len(more)))
    assert scripted.http.get("/health").is_success


def test_the_size_limit(scripted, probe_url):
    def get(url, size):
        headers = {"X-One": "a" * (size // 2), "X-Two": "a" * (size // 2)}
        return httpx.get(f"{url}/health", headers=headers, trust_env=False).status_code

    assert get(scripted.url, 63_000) == get(probe_url, 63_000) == 200
    assert get(scripted.url, 75_000) == 431
    with pytest.raises(httpx.TransportError):
        get(probe_url, 75_000)


def test_the_probe_port_refuses_other_sites(probe_url):
    for header in ({"Host": "site.example"}, {"Origin": "http://site.example"}):
        assert httpx.get(f"{probe_url}/metrics", headers=header, trust_env=False).status_code == 403


@pytest.mark.slow
def test_slow_headers_are_cut_off_and_slow_answers_are_not(scripted, probe_url):
    scripted.say("a", end=False)
    with contextlib.ExitStack() as stack:

        def opened(start, url=scripted.url, answer=None):
            client = stack.enter_context(connect(url))
            client.sendall(start)
            if answer:
                received = b""
                while not received.endswith(b"}"):
                    received += client.recv(65536)
                assert received.startswith(b"HTTP/1.1 %d" % answer)
            return client

        body = b'{"prompt": "Hi"}'
        waiting = opened(CHUNKED + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body))
        idle = opened(GET + b"\r\n", answer=200)
        late_body = opened(POST + b"Content-Length: 1\r\n\r\n", answer=401)
        late_body.sendall(b"a")
        half_line = opened(b"GET /hea")
        drips = {
            opened(b""): b"",
            opened(GET + b"X: "): b"a",
            opened(GET + b"X: ", probe_url): b"a",
            opened(GET + b"\r\n", answer=200): b"\r\n",
            opened(POST + b"Content-Length: 9999\r\n\r\n", answer=401): b"a",
        }

        def all_closed():
            for client in select.select(list(drips), [], [], 0)[0]:
                del drips[client]
            for client, drop in drips.items():
                with contextlib.suppress(ConnectionError):
                    client.sendall(drop)
            time.sleep(0.5)
            return not drips

        wait_for(all_closed, 25, lambda: drips.values())
        assert half_line.recv(65536).startswith(b"HTTP/1.1 408")
        assert select.select([waiting, idle, late_body], [], [], 0)[0] == []


@pytest.mark.parametrize(
    "start",
    [b"", GET + b"\r\n", CHUNKED],
    ids=["silent", "kept alive", "without their bodies"],
)
def test_idle_connections_lock_nobody_out_and_cut_no_answer(scripted, start):
    gateway = psutil.Process(scripted.gateway.pid)
    soft, hard = gateway.rlimit(psutil.RLIMIT_NOFILE)
    scripted.say("a", end=False)
    with contextlib.ExitStack() as stack:
        body = b'{"prompt": "Hi"}'
        waiting = stack.enter_context(connect(scripted.url))
        waiting.sendall(CHUNKED + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body))
        wait_for(lambda: scripted.worker.open_jobs)
        gateway.rlimit(psutil.RLIMIT_NOFILE, (256, hard))
        stack.callback(gateway.rlimit, psutil.RLIMIT_NOFILE, (soft, hard))
        for _ in range(300):
            stack.enter_context(connect(scripted.url)).sendall(start)
        assert httpx.get(f"{scripted.url}/health", trust_env=False).is_success
        assert gateway.num_fds() < 256
        assert select.select([waiting], [], [], 0)[0] == []
