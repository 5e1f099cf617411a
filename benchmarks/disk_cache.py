"""A prompt computed, and read from disk after a restart: `python -m benchmarks.disk_cache MODEL`.

Each round starts a new worker. Before it does, the files are synced and dropped from the page
cache. The time is a client's, to the first token. Other flags go to the workers.
"""

import argparse
import os
import random
import statistics
import tempfile
import time

from baton.kv_transfer.disk.files import root_in
from tests.support.cluster import Cluster


def first_token(cluster, prompt):
    body, began = {"prompt": prompt, "max_tokens": 1, "temperature": 0}, time.monotonic()
    reply = cluster.http.post("/v1/completions", json=body, timeout=3600).raise_for_status().json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return time.monotonic() - began, cached, reply["choices"][0]["text"]


def drop_from_page_cache(paths):
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary one")
    args, flags = parser.parse_known_args()

    prompt, times = random.Random(0).choices(range(256), k=args.tokens), []
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, Cluster(args.model) as cluster:
        for number in range(1 + args.rounds):
            drop_from_page_cache(paths := list(root_in(folder).glob("??/*")))
            disk = ("--disk-cache-dir", folder, "--disk-cache-gb", 1000)
            worker = cluster.add_worker("both", *disk, *flags)
            cluster.wait_ready()
            seconds, cached, text = first_token(cluster, prompt)
            print(f"{seconds:8.3f} s with {cached:,} tokens cached, then {text!r}", flush=True)
            times.append(seconds)
            worker.stop() if number == 0 else worker.kill()  # a drain ends the writes
        size = sum(path.stat().st_size for path in paths) / 1e9
    print(f"Computed in {times[0]:.2f} s. Its {size:.2f} GB came back from disk in", end=" ")
    print(f"{statistics.median(times[1:]):.2f} s (the median of {args.rounds})")


if __name__ == "__main__":
    main()
