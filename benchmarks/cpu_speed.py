"""`baton up` on a CPU beside llama.cpp's server, with the same threads and the same client.

    python -m benchmarks.cpu_speed FILE.gguf [--model MODEL] [--llama-server PATH] [-- FLAGS]

Baton serves the same file unless --model names another, and takes FLAGS. The servers take turns,
with greedy, streamed completions of random token ids, so nothing is cached. Neither speculates.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import httpx

from baton.services.common.processes import free_port
from baton.services.launcher.host import usable_cores

SHORT, LONG, OUTPUT, CLIENTS = 32, 512, 128, 8
START_SECONDS = 1800


class BrokenStreamError(Exception):
    """A stream ended without its usage."""


@contextlib.contextmanager
def server(command: list[str], probe: str) -> Iterator[httpx.Client]:
    """Starts a server, and gives a client once the route `probe` answers."""
    port, deadline = free_port(), time.monotonic() + START_SECONDS
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    # Importing Baton sets this, and llama.cpp's threads must keep their own way of waiting.
    env = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as http,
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


def _answers(http: httpx.Client, route: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return http.get(route).is_success
    return False


def complete(http: httpx.Client, inputs: int, outputs: int) -> tuple[float, float]:
    """Seconds until the first chunk, and until the last."""
    body = {"prompt": random.choices(range(1000, 20000), k=inputs), "max_tokens": outputs}
    options = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
    sent = time.perf_counter()
    with http.stream("POST", "/v1/completions", json=body | options | {"stream": True}) as reply:
        lines = reply.raise_for_status().iter_lines()
        chunks = [(time.perf_counter() - sent, line) for line in lines if line[:7] == "data: {"]
    if "usage" not in (last := json.loads(chunks[-1][1][6:])):
        raise BrokenStreamError(last)
    assert last["usage"]["completion_tokens"] == outputs
    return chunks[0][0], chunks[-1][0]


def decode(http: httpx.Client) -> float:
    first, last = complete(http, SHORT, OUTPUT)
    return (OUTPUT - 1) / (last - first)


def prefill(http: httpx.Client) -> float:
    return LONG / complete(http, LONG, 1)[0]


def concurrent(http: httpx.Client) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda _: complete(http, SHORT, OUTPUT // 2), range(CLIENTS)))
    return CLIENTS * (OUTPUT // 2) / (time.perf_counter() - started)


def rate(load: Callable[[httpx.Client], float], http: httpx.Client) -> float:
    """A round that fails, as some of llama.cpp's do, is reported and run once more."""
    try:
        return load(http)
    except (BrokenStreamError, httpx.HTTPStatusError) as error:
        print(f"{http.base_url} ended a stream with {error}", flush=True)
        return load(http)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--model")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_intermixed_args()
    ours = [sys.executable, "-m", "baton", "up", args.model or args.gguf, "--device", "cpu"]
    theirs = [args.llama_server, "--model", args.gguf, "--threads", str(usable_cores())]
    theirs += ["--parallel", str(CLIENTS), "--ctx-size", str(CLIENTS * 2 * LONG)]
    with (
        server([*ours, "--speculate", "off", *args.flags], "/ready") as baton,
        server([*theirs, "--cache-ram", "0"], "/health") as llama,
    ):
        for http in (baton, llama):
            complete(http, SHORT, 8)
        print(f"tokens a second on {usable_cores()} threads: median (least to most)")
        for load in (decode, prefill, concurrent):
            rounds = [(rate(load, baton), rate(load, llama)) for _ in range(args.rounds)]
            rates = list(zip(*rounds, strict=True))
            texts = [f"{statistics.median(r):.1f} ({min(r):.1f} to {max(r):.1f})" for r in rates]
            ratio = statistics.median(rates[0]) / statistics.median(rates[1])
            print(
                f"{load.__name__}: Baton {texts[0]}, llama.cpp {texts[1]}: {ratio:.2f}", flush=True
            )


if __name__ == "__main__":
    main()
