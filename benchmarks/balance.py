"""Simulates `--balance-roles` against every fixed layout: `python -m benchmarks.balance`.

Eight H100s serve the shape of Llama-3.1-8B or Qwen3-30B-A3B. There are 45 ways to give them roles,
and each is stopped once it has missed more requests than balancing did, except that eight `both`
workers always run to the end. Balancing starts from those, one second before the load. It exits
with 1 if balancing serves fewer requests than a fixed layout under a shifting load, or 5% fewer
under a steady one.
"""

import argparse
import gc
import sys
import tempfile
from dataclasses import replace

from baton.plan.cards import CARDS
from baton.plan.loads import Phase, make_trace
from baton.plan.replay import Simulation, roles_of
from baton.plan.roofline import Roofline
from baton.plan.shape import LLAMA_8B, read_shape
from baton.services.router.balance.forecast import Layout
from baton.services.router.balance.traffic import Targets
from tests.support.shapes import write_config

WORKERS, TTFT_SECONDS = 8, 1.5
with tempfile.TemporaryDirectory() as folder:
    QWEN3_30B = replace(read_shape(write_config(folder, "Qwen3-30B-A3B")), context=32_768)
# Large blocks only make the simulation quicker. The link is under half of NVLink's.
DENSE, EXPERTS = (
    replace(Roofline(shape, CARDS["H100"]).worker(2000, link_gbps=1600), block_size=64)
    for shape in (LLAMA_8B, QWEN3_30B)
)
# Each load of the dense model keeps about three quarters of the cards busy.
PROMPTS, ANSWERS = Phase(60, 24, 8000, 100), Phase(90, 24, 1000, 1800)
LONGER_PROMPTS, SHORTER_ANSWERS = Phase(60, 14, 12000, 200), Phase(90, 40, 500, 1000)
FEWER_PROMPTS, FEWER_ANSWERS = Phase(60, 12, 8000, 100), Phase(90, 3, 1000, 800)
# At 20 ms, these want more prefill workers than a fleet opens with, and fewer.
EXPERT_PROMPTS, EXPERT_ANSWERS = Phase(90, 24, 8000, 30), Phase(90, 6, 1000, 800)
BRIEF_PROMPTS = EXPERT_PROMPTS._replace(seconds=60)
LOADS = {
    "shifting": (DENSE, [PROMPTS._replace(seconds=30), ANSWERS, PROMPTS]),
    "milder": (DENSE, [LONGER_PROMPTS, SHORTER_ANSWERS, LONGER_PROMPTS]),
    "prompts": (DENSE, [PROMPTS]),
    "answers": (DENSE, [ANSWERS]),
    "experts": (EXPERTS, [FEWER_PROMPTS, FEWER_ANSWERS, FEWER_PROMPTS]),
    "expert-prompts": (EXPERTS, [EXPERT_PROMPTS]),
    "expert-answers": (EXPERTS, [EXPERT_ANSWERS]),
    "surge": (EXPERTS, [Phase(25, 2, 8000, 100), Phase(45, 16, 8000, 150)]),
    # No one split suits both.
    "prompts-first": (EXPERTS, [BRIEF_PROMPTS, EXPERT_ANSWERS, BRIEF_PROMPTS]),
    "answers-first": (EXPERTS, [EXPERT_ANSWERS, BRIEF_PROMPTS, EXPERT_ANSWERS]),
}
ALL_BOTH = Layout(both=WORKERS)
OTHERS = [
    Layout(prefill, WORKERS - prefill - both, both)
    for both in range(WORKERS)
    for prefill in range(WORKERS - both + 1)
]


def simulate(worker, trace, layout, targets, most_misses=float("inf"), balances=False):
    gc.collect()  # the last simulation, which is full of cycles
    simulation = Simulation(worker, roles_of(layout), targets, balances=balances)
    simulation.run(trace, most_misses=most_misses)
    return simulation


def compare(load, gap_ms, seed, verbose):
    worker, phases = LOADS[load]
    trace, targets = make_trace(phases, seed), Targets(TTFT_SECONDS, gap_ms / 1000)
    run = simulate(worker, trace, ALL_BOTH, targets, balances=True)
    for at, change in run.changes if verbose else ():
        print(f"  at {at:.0f} s: {change.reason}")
    requests, balanced, changes = len(trace), run.misses, len(run.changes)
    # Until its first change, balancing is that very run.
    both = simulate(worker, trace, ALL_BOTH, targets).misses if changes else balanced
    best, fewest = None, min(both, balanced)
    for layout in OTHERS:
        if fewest and (misses := simulate(worker, trace, layout, targets, fewest).misses) < fewest:
            best, fewest = layout, misses

    def met(misses):
        return f"{requests - misses} ({1 - misses / requests:.1%})"

    others = f"{best} {met(fewest)}" if best else "no other does better than both of these"
    print(
        f"{load}, gap {gap_ms:g} ms, seed {seed}, {requests} requests: balancing "
        f"{met(balanced)} in {changes} changes; {ALL_BOTH} {met(both)}; {others}",
        flush=True,
    )
    least = 1 if len(phases) > 1 else 0.95
    return requests - balanced >= least * (requests - fewest)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--gaps-ms", type=float, nargs="+", default=[20, 30, 100])
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--verbose", action="store_true", help="print each change's reason")
    args = parser.parse_args()
    gc.set_threshold(100_000)
    print(f"Simulated: the requests with a first token in {TTFT_SECONDS} s, and no longer gap")
    held = [
        compare(load, gap_ms, seed, args.verbose)
        for load in args.loads
        for gap_ms in args.gaps_ms
        for seed in args.seeds
    ]
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
