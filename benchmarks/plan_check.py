"""`baton plan`'s estimates against docs/performance.md: `python -m benchmarks.plan_check`.

Each workload is simulated on one `both` worker, from the model's config and the card's data sheet.
"""

import itertools
import random
import tempfile

from baton.bench.files import TracedRequest
from baton.bench.results import summarize
from baton.bench.settings import Level, Objectives
from baton.plan.cards import CARDS
from baton.plan.replay import Simulation
from baton.plan.roofline import Roofline
from baton.plan.shape import read_shape
from tests.support.shapes import write_config


def poisson(rate):
    clock = random.Random(0)
    return itertools.accumulate(1000 * clock.expovariate(rate) for _ in itertools.count())


# Requests a second (0 is all at once), prompt lengths, output length. A worker runs 256 at a time.
WORKLOADS = {
    "one request": (0, [1024], 256),
    "64 prompts": (0, [2048] * 64, 1),
    "long prompt": (0, [16384], 1),
    "64 requests": (0, [2048] * 64, 512),
    "512 requests": (0, [1024] * 512, 256),
    "mixed": (8, [512, 512, 8192, 512, 512] * 40, 256),
}
FIGURES = {
    "ms a token": ("one request", lambda run: run.tpot_ms.p50),
    "prompt tokens/s": ("64 prompts", lambda run: run.input_tokens / run.seconds),
    "output/s of 64": ("64 requests", lambda run: run.output_tokens_per_s),
    "output/s of 512": ("512 requests", lambda run: run.output_tokens_per_s),
    "long prompt's ms": ("long prompt", lambda run: run.ttft_ms.p50),
    "mixed gap p99": ("mixed", lambda run: run.gap_ms.p99),
    "mixed TTFT p50": ("mixed", lambda run: run.ttft_ms.p50),
    "mixed TTFT p99": ("mixed", lambda run: run.ttft_ms.p99),
}
# In the order of `FIGURES`. The last three rows were measured with release 0.1.0.
MEASURED = {
    ("Llama-3.1-8B", None, "H200"): (4.11, 43_643, 4124, 6248, 497, 18.8, 50, 410),
    ("Llama-3.1-8B", "fp8", "H200"): (2.59, 72_542, 5603, 8806),
    ("Qwen3-30B-A3B", None, "H200"): (3.40, 74_336, 2844),
    ("Qwen3-30B-A3B", "fp8", "H200"): (None, 97_312, None, 8862),
    ("Qwen3.5-9B", None, "H200"): (4.50, 41_832, None, 5671),
    ("gpt-oss-20b", None, "H200"): (2.13, 74_910, None, 10_527),
    ("Qwen3-4B", None, "H200"): (None, None, None, 9113),
    ("Qwen3-14B", None, "H200"): (None, None, None, 3623),
    ("Llama-3.1-8B", None, "H100"): (5.56, 43_981, 3380, 5856, 494),
    ("Qwen3-30B-A3B", None, "H100"): (3.97, 69_442, 1707),
    ("Qwen3-0.6B", None, "H100"): (1.06, 300_025, None, 15_832),
}


def simulate(roofline, workload):
    rate, prompts, output = WORKLOADS[workload]
    times = poisson(rate) if rate else itertools.repeat(0)
    trace = [TracedRequest(at, n, output, []) for at, n in zip(times, prompts, strict=False)]
    worker = roofline.worker(sum(prompts) / len(prompts) + output, link_gbps=400)
    return summarize(Level("speed", 1), Simulation(worker, ["both"]).run(trace), Objectives())


def main():
    for (name, quantization, card), figures in MEASURED.items():
        with tempfile.TemporaryDirectory() as folder:
            roofline = Roofline(read_shape(write_config(folder, name), quantization), CARDS[card])
        print(f"{name}, {quantization or 'as published'}, {card}")
        for (label, (workload, read)), measured in zip(FIGURES.items(), figures, strict=False):
            if measured:
                guess = read(simulate(roofline, workload))
                print(f"  {label}: {guess:,.6g} against {measured:,}, {guess / measured - 1:+.0%}")


if __name__ == "__main__":
    main()
