"""`baton up` on a CPU beside llama.cpp's server, with the same threads and the same client.

    python -m benchmarks.cpu_speed FILE.gguf [--model MODEL] [--llama-server PATH] [-- FLAGS]

Baton serves the same file unless --model names another, and takes FLAGS. The servers take turns,
with greedy, streamed completions of random token ids, so nothing is cached. Neither speculates.
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import httpx

from baton.services.launcher.host import usable_cores
from benchmarks.servers import server

SHORT, LONG, OUTPUT, CLIENTS = 32, 512, 128, 8


class BrokenStreamError(Exception):
    """A stream ended without its usage."""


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


def rate(load: Callable[[httpx.Client], float], http: httpx.Client, name: str) -> float:
    """A round that fails, as some of llama.cpp's do, is reported and run once more."""
    try:
        return load(http)
    except (BrokenStreamError, httpx.HTTPStatusError) as error:
        print(f"{name} ended a stream with {error}", flush=True)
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
            rounds = [
                (rate(load, baton, "Baton"), rate(load, llama, "llama.cpp"))
                for _ in range(args.rounds)
            ]
            rates = list(zip(*rounds, strict=True))
            texts = [f"{statistics.median(r):.1f} ({min(r):.1f} to {max(r):.1f})" for r in rates]
            ratio = statistics.median(rates[0]) / statistics.median(rates[1])
            print(
                f"{load.__name__}: Baton {texts[0]}, llama.cpp {texts[1]}: {ratio:.2f}", flush=True
            )


if __name__ == "__main__":
    main()
