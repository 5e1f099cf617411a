"""How many different answers one request gets among random traffic, with a worker killed midway.

    python -m benchmarks.determinism MODEL [--runs 1000] [flags of `baton up`]

It starts the server itself. Give it --deterministic, and two workers that can take over from each
other. Answers differ if a token or any bit of a log-probability does. It exits with 1 if any do.
"""

import argparse
import json
import os
import random
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from benchmarks.servers import server

START_SECONDS = 900
TOKENS = range(10, 250)  # ids that any vocabulary has


def complete(http: httpx.Client, prompt: list[int], **fields: Any) -> Any:
    body = {"prompt": prompt, "ignore_eos": True, "temperature": 1} | fields
    return http.post("/v1/completions", json=body).raise_for_status().json()


def make_traffic(http: httpx.Client, args: argparse.Namespace, done: threading.Event) -> None:
    while not done.is_set():
        prompt = random.choices(TOKENS, k=random.randint(1, 2 * args.input_tokens))
        complete(http, prompt, max_tokens=random.randint(1, args.output_tokens))


def measure(http: httpx.Client, args: argparse.Namespace) -> int:
    """Prints what the runs met, and returns the number of different answers."""
    prompt, done = random.Random(0).choices(TOKENS, k=args.input_tokens), threading.Event()
    fields = {"seed": 0, "max_tokens": args.output_tokens, "logprobs": 5, "return_trace": True}
    answers: Counter[str] = Counter()
    met: Counter[str] = Counter()
    with ThreadPoolExecutor(args.traffic + 1) as others, ThreadPoolExecutor(args.at_once) as runs:
        traffic = [others.submit(make_traffic, http, args, done) for _ in range(args.traffic)]
        try:
            # Half of the runs have a salt of their own, and so compute the prompt afresh.
            results = [
                runs.submit(complete, http, prompt, cache_salt=str(run % 2 * run), **fields)
                for run in range(args.runs)
            ]
            for run, result in enumerate(results):
                answer = result.result()
                answers[json.dumps(answer["choices"])] += 1
                trace = answer["trace"]
                met.update(name for name in ("cached_tokens", "source", "failovers") if trace[name])
                if run == args.runs // 2:
                    workers = http.get("/admin/workers").raise_for_status().json()["workers"]
                    os.kill(max(workers, key=lambda each: each["running"])["pid"], signal.SIGKILL)
        finally:
            done.set()
        for each in traffic:
            each.result()
    print(
        f"{args.runs} runs gave {len(answers)} different answers. {met['cached_tokens']} had a "
        f"prefix hit, {met['source']} a hand-over and {met['failovers']} a failover"
    )
    return len(answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--at-once", type=int, default=16, help="runs in flight")
    parser.add_argument("--traffic", type=int, default=48, help="other requests in flight")
    parser.add_argument("--input-tokens", type=int, default=1024)
    parser.add_argument("--output-tokens", type=int, default=256)
    args, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "baton", "up", args.model, "--max-queue-seconds", "0", *flags]
    with server(command, "/ready", START_SECONDS) as http:
        sys.exit(measure(http, args) > 1)


if __name__ == "__main__":
    main()
