"""What `baton plan` predicts for fixed workloads: `python -m benchmarks.plan_check`."""

import itertools
import random

from baton.bench.files import TracedRequest
from baton.bench.results import summarize
from baton.bench.settings import Level, Objectives
from baton.plan.replay import replay


def poisson(rate):
    clock = random.Random(0)
    return itertools.accumulate(1000 * clock.expovariate(rate) for _ in itertools.count())


# Arrival times in ms, prompt lengths, output length.
WORKLOADS = {
    "single": ([0], [1024], 256),
    "prefill": (itertools.repeat(0), [2048] * 64, 1),
    "long": ([0], [16384], 1),
    "decode": (itertools.repeat(0), [2048] * 64, 512),
    "mixed": (poisson(8), [512, 512, 8192, 512, 512] * 40, 256),
}

if __name__ == "__main__":
    for name, (times, prompts, output) in WORKLOADS.items():
        trace = [TracedRequest(at, n, output, []) for at, n in zip(times, prompts, strict=False)]
        run = summarize(Level("speed", 1), replay(trace, ["both"], 1, 400), Objectives())
        figures = [
            f"{run.input_tokens / run.seconds:,.0f} in and {run.output_tokens_per_s:,.0f} out/s"
        ]
        for label, spread in {"TTFT": run.ttft_ms, "TPOT": run.tpot_ms, "gap": run.gap_ms}.items():
            figures += [f"{label} {spread.p50:.2f} ms, p99 {spread.p99:.2f}"] if spread else []
        print(f"{name}, simulated:", "; ".join(figures))
