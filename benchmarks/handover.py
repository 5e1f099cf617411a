"""How soon the first two tokens come after a long, cold prompt.

    python -m benchmarks.handover URL [URL ...] [--tokens 8192] [--turn 1] [--rest 0]

Give it a cluster that hands over and a `both` worker, to see what the hand-over costs. They take
turns, so they may share a card. A request's time depends on which server had the one before, so
each place in a turn has its own figures.
"""

import argparse
import json
import random
import statistics
import time

import httpx

STATUS_SECONDS = 1.5  # by then an idle worker has counted, and the gateway has heard of it


def token_times(http: httpx.Client, tokens: int, rest: float) -> list[float]:
    time.sleep(rest)
    prompt = random.choices(range(100, 250), k=tokens)
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    content = json.dumps(body | {"stream": True, "return_token_ids": True})
    times, sent = [], time.perf_counter()
    with http.stream("POST", "/v1/completions", content=content) as reply:
        for line in reply.raise_for_status().iter_lines():
            for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
                times += [time.perf_counter() - sent] * len(choice.get("token_ids") or ())
    return times


def kv_moved(http: httpx.Client) -> tuple[int, set[str]]:
    """The KV bytes that a server's workers have received, and the connectors last used."""
    time.sleep(STATUS_SECONDS)
    workers = http.get("/admin/workers").raise_for_status().json()["workers"]
    ways = {route["way"] for worker in workers for route in worker["kv_routes"].values()}
    return sum(worker["kv_bytes_received"] for worker in workers), ways


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--turn", type=int, default=1, help="requests in a row to each server")
    parser.add_argument("--rest", type=float, default=0, help="seconds before each request")
    args = parser.parse_args()
    headers = {"Content-Type": "application/json"}
    clients = [httpx.Client(base_url=url, headers=headers, timeout=300) for url in args.urls]
    turns = [(http, place) for http in clients for place in range(1, 1 + args.turn)]
    earlier = [kv_moved(http)[0] for http in clients]
    rounds = [  # the first connects
        [token_times(http, args.tokens, args.rest) for http, _ in turns]
        for _ in range(1 + args.repeats)
    ]
    for (http, place), runs in zip(turns, zip(*rounds[1:], strict=True), strict=True):
        first, second = (1000 * statistics.median(run[at] for run in runs) for at in (0, 1))
        medians = f"median {first:.1f} ms to the first token, {second:.1f} ms to the second"
        spread = 1000 * statistics.pstdev(run[1] for run in runs)
        print(f"{http.base_url}, request {place} of a turn: {medians} (deviation {spread:.1f} ms)")
    for http, before in zip(clients, earlier, strict=True):
        total, ways = kv_moved(http)
        mean = (total - before) / (len(rounds) * args.turn) / 2**20
        over = "".join(f", over {way}" for way in sorted(ways))
        print(f"{http.base_url} handed over {mean:.1f} MiB a request{over}")


if __name__ == "__main__":
    main()
