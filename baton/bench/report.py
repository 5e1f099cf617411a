"""Prints a benchmark's results as a table, with remarks on whatever may skew them."""

from collections.abc import Iterator

from baton.bench.results import Results, Run
from baton.client import printable
from baton.tables import print_table

LATE_MS = 50
DRAIN_SHARE = 0.15
ERRORS_SHOWN = 3


def print_results(results: Results) -> None:
    print(printable(f"{results.model} at {results.url}: {results.load}\n"))
    print_table([_row(run) for run in results.runs])
    objectives = vars(results.objectives).items()
    stated = [f"--{name.replace('_', '-')} {limit:g}" for name, limit in objectives if limit]
    if stated:
        print(f"\nGoodput counts the requests within {' '.join(stated)}.")
    for run in results.runs:
        for remark in _remarks(run):
            print(f"At {run.level}: {remark}")


def _row(run: Run) -> dict[str, str]:
    row = {
        run.level.pacing: f"{run.level.value:g}",
        "done": f"{run.completed}/{run.completed + run.failed}",
        "req/s": _figure(run.requests_per_s),
    }
    if run.goodput_per_s is not None:
        row["good\nreq/s"] = _figure(run.goodput_per_s)
    row["in\ntok/s"] = _figure(run.input_tokens and run.input_tokens / run.seconds)
    row["out\ntok/s"] = _figure(run.output_tokens_per_s)
    row["cached"] = "-"
    if run.input_tokens and run.cached_tokens is not None:
        row["cached"] = f"{run.cached_tokens / run.input_tokens:.0%}"
    for name, spread in {"TTFT": run.ttft_ms, "TPOT": run.tpot_ms, "gap": run.gap_ms}.items():
        row[f"{name}\np50 ms"] = _figure(spread.p50 if spread else None)
        row[f"{name}\np99 ms"] = _figure(spread.p99 if spread else None)
    return row


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _remarks(run: Run) -> Iterator[str]:
    errors = list(run.errors.items())
    for message, count in errors[:ERRORS_SHOWN]:
        yield f"{count} failed: {message}"
    if others := sum(count for _, count in errors[ERRORS_SHOWN:]):
        yield f"{others} failed in other ways, which --json lists."
    if later := run.later_ttft_ms:
        p50, p99 = _figure(later.p50), _figure(later.p99)
        yield f"from the second turn on, TTFT is {p50} ms at p50 and {p99} ms at p99."
    if run.short:
        yield f"{run.short} got fewer tokens than they asked for."
    if run.uncounted:
        yield f"{run.uncounted} came without usage, so each event was counted as one token."
    if run.level.pacing == "concurrency":
        if run.conversations and run.conversations < run.level.value:
            yield f"only {run.conversations} of the users had anything to send. Raise --requests."
    elif run.drain_seconds and (share := run.drain_seconds / run.seconds) > DRAIN_SHARE:
        yield (
            f"{share:.0%} of the run came after the last arrival, which lowers its rates. "
            "If that stays so with more --requests, the server is overloaded."
        )
    if run.client_late_ms > LATE_MS:
        yield f"this client fell up to {run.client_late_ms:,.0f} ms behind, which skews the times."
