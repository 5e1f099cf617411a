"""Simulates `--balance-roles` against every fixed layout: `python -m benchmarks.balance`.

Eight H100s serve Llama-3.1-8B's shape. There are 45 ways to give them roles, and each is stopped
once it has missed more requests than balancing did, except that eight `both` workers always run to
the end. Balancing starts from those, and learns the step times as it goes. It exits with 1 if
balancing serves fewer requests than a fixed layout under a shifting load, or 5% fewer under a
steady one.
"""

import argparse
import gc
import sys
from dataclasses import replace

from baton.plan.cards import CARDS
from baton.plan.loads import Phase, make_trace
from baton.plan.replay import Simulation, roles_of
from baton.plan.roofline import Roofline
from baton.plan.shape import LLAMA_8B
from baton.services.router.balance.forecast import Layout
from baton.services.router.balance.traffic import Targets

WORKERS, TTFT_SECONDS = 8, 1.5
# Large blocks only make the simulation quicker. The link is under half of NVLink's.
WORKER = replace(Roofline(LLAMA_8B, CARDS["H100"]).worker(2000, link_gbps=1600), block_size=64)
# Each load keeps about three quarters of the cards busy.
PROMPTS, ANSWERS = Phase(60, 24, 8000, 100), Phase(90, 24, 1000, 1800)
LONGER_PROMPTS, SHORTER_ANSWERS = Phase(60, 14, 12000, 200), Phase(90, 40, 500, 1000)
LOADS = {
    "shifting": [PROMPTS._replace(seconds=30), ANSWERS, PROMPTS],
    "milder": [LONGER_PROMPTS, SHORTER_ANSWERS, LONGER_PROMPTS],
    "prompts": [PROMPTS],
    "answers": [ANSWERS],
}
ALL_BOTH = Layout(both=WORKERS)
OTHERS = [
    Layout(prefill, WORKERS - prefill - both, both)
    for both in range(WORKERS)
    for prefill in range(WORKERS - both + 1)
]


def simulate(trace, layout, targets, most_misses=float("inf"), balances=False):
    gc.collect()  # the last simulation, which is full of cycles
    simulation = Simulation(WORKER, roles_of(layout), targets, balances=balances)
    simulation.run(trace, most_misses=most_misses)
    return simulation


def total_misses(traces, layout, targets, most=float("inf")):
    """Exact up to `most`."""
    misses = 0
    for trace in traces:
        if misses <= most:
            misses += simulate(trace, layout, targets, most - misses).misses
    return misses


def compare(load, gap_ms, seeds, verbose):
    traces = [make_trace(LOADS[load], seed) for seed in seeds]
    targets, requests = Targets(TTFT_SECONDS, gap_ms / 1000), sum(map(len, traces))
    balanced = changes = both = 0
    for trace in traces:
        run = simulate(trace, ALL_BOTH, targets, balances=True)
        for at, change in run.changes if verbose else ():
            print(f"  at {at:.0f} s: {change.reason}")
        balanced, changes = balanced + run.misses, changes + len(run.changes)
        # Until its first change, balancing is that very run.
        both += simulate(trace, ALL_BOTH, targets).misses if run.changes else run.misses
    best, fewest = None, min(both, balanced)
    for layout in OTHERS:
        if fewest and (misses := total_misses(traces, layout, targets, fewest)) < fewest:
            best, fewest = layout, misses

    def met(misses):
        return f"{requests - misses} ({1 - misses / requests:.1%})"

    others = f"{best} {met(fewest)}" if best else "no other does better than both of these"
    print(
        f"{load}, gap {gap_ms:g} ms, seeds {seeds}, {requests} requests: balancing "
        f"{met(balanced)} in {changes} changes; {ALL_BOTH} {met(both)}; {others}",
        flush=True,
    )
    least = 1 if len(LOADS[load]) > 1 else 0.95
    return requests - balanced >= least * (requests - fewest)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--gaps-ms", type=float, nargs="+", default=[30, 100])
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--total", action="store_true", help="one fixed layout for all the seeds")
    parser.add_argument("--verbose", action="store_true", help="print each change's reason")
    args = parser.parse_args()
    gc.set_threshold(100_000)
    print(f"Simulated: the requests with a first token in {TTFT_SECONDS} s, and no longer gap")
    held = [
        compare(load, gap_ms, seeds, args.verbose)
        for load in args.loads
        for gap_ms in args.gaps_ms
        for seeds in ([args.seeds] if args.total else [[seed] for seed in args.seeds])
    ]
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
