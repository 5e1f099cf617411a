"""Simulates each way to divide the cards, and recommends one."""

from pathlib import Path

from rich.console import Console
from rich.progress import track

from baton.bench.files import read_trace
from baton.bench.results import Run, summarize
from baton.bench.settings import Level, Objectives
from baton.plan import card
from baton.plan.replay import replay
from baton.plan.settings import PlanSettings
from baton.proto.control import Role
from baton.proto.errors import SetupError
from baton.tables import print_table

MOST_SPLITS = 7
ENOUGH = 0.9


def run_plan(path: Path, settings: PlanSettings, objectives: Objectives) -> None:
    if not any(vars(objectives).values()):
        raise SetupError("give at least one of --max-ttft-ms, --max-tpot-ms and --max-gap-ms")
    trace, cards = read_trace(path)[: settings.requests], settings.cards
    if (longest := max(r.input_length + max(r.output_length, 1) for r in trace)) > card.CONTEXT:
        raise SetupError(f"{path} has a request of {longest:,} tokens; {card.CONTEXT:,} would fit")

    fleets: dict[str, list[Role]] = {f"--both {cards}": ["both"] * cards}
    for n in sorted({round(cards * k / (MOST_SPLITS + 1)) for k in range(1, MOST_SPLITS + 1)}):
        if 0 < n < cards:
            roles: list[Role] = ["prefill" if at < n else "decode" for at in range(cards)]
            fleets[f"--prefill {n} --decode {cards - n}"] = roles
    runs = {}
    progress = track(fleets.items(), "simulating", console=Console(stderr=True), transient=True)
    for name, roles in progress:
        samples = replay(trace, roles, settings.speed, settings.link_gbps)
        runs[name] = summarize(Level("speed", settings.speed), samples, objectives)

    print(f"Simulated, not measured: {len(trace):,} requests, an 8B model, {cards} H100s\n")
    print_table([_row(name, run) for name, run in runs.items()])
    both, *splits = runs
    split = max(splits, key=lambda name: _rank(runs[name]))
    print(f"\nThe best split is {split}: {_good(runs[split]):.1%} of requests meet the objectives.")
    verdict = "as good or better" if _good(runs[both]) >= _good(runs[split]) else "worse"
    print(f"With {both} it is {_good(runs[both]):.1%}, which is {verdict}.")
    if max(map(_good, runs.values())) < ENOUGH:
        print(f"Neither reaches {ENOUGH:.0%}: try more --cards, or looser objectives.")


def _good(run: Run) -> float:
    return round((run.goodput_per_s or 0) * run.seconds) / run.completed


def _rank(run: Run) -> tuple[float, float]:
    return _good(run), -run.latency_ms.mean if run.latency_ms else 0


def _row(name: str, run: Run) -> dict[str, str]:
    row = {"workers": name, "meet\nobjectives": f"{_good(run):.1%}"}
    row["cached"] = f"{(run.cached_tokens or 0) / (run.input_tokens or 1):.0%}"
    for label, spread in {"TTFT": run.ttft_ms, "TPOT": run.tpot_ms, "gap": run.gap_ms}.items():
        row[f"{label}\np50 ms"] = f"{spread.p50:,.1f}" if spread else "-"
        row[f"{label}\np99 ms"] = f"{spread.p99:,.1f}" if spread else "-"
    return row
