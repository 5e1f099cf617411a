"""The memory of a whole `baton up` on a CPU, while it starts and while it serves.

    python -m benchmarks.cpu_memory MODEL [FLAGS]

It counts each page once: the processes' proportional shares of their own memory and libraries, and
every page of the files in memory that hold the weights and the pools. It needs Linux.
"""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

import psutil

from benchmarks.cpu_speed import complete
from benchmarks.servers import server

GIB = 2**30


def descendants_bytes() -> int:
    own, files = 0, {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines():
                if line.startswith(("Pss_Anon:", "Pss_File:")):
                    own += int(line.split()[1]) * 1024
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(link).startswith("/memfd:"):
                        files[link.stat().st_ino] = link.stat().st_blocks * 512
    return own + sum(files.values())


def main() -> None:
    samples: list[int] = []

    def report(event: str) -> None:
        peak, now = max(samples) / GIB, descendants_bytes() / GIB
        print(f"{event}: at most {peak:.2f} GiB, and now {now:.2f}", flush=True)
        samples.clear()

    def watch() -> None:
        while True:
            samples.append(descendants_bytes())
            time.sleep(0.5)

    threading.Thread(target=watch, daemon=True).start()
    command, started = [sys.executable, "-m", "baton", "up", *sys.argv[1:]], time.monotonic()
    with server([*command, "--device", "cpu"], "/ready") as http:
        report(f"ready after {time.monotonic() - started:.0f} s")
        first, last = complete(http, 128, 32)
        report(f"128 tokens in after {first:.1f} s, then {31 / (last - first):.1f} a second")


if __name__ == "__main__":
    main()
