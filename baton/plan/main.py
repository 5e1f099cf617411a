"""Says what fits, simulates the ways to divide the cards, and recommends one."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console

from baton.bench.files import TracedRequest, read_trace
from baton.bench.results import Run, summarize
from baton.bench.settings import Level, Objectives
from baton.plan.loads import Phase, longest, make_trace
from baton.plan.options import ENOUGH, Option, measured_worker, rooflines
from baton.plan.replay import Simulation, roles_of
from baton.plan.roofline import Roofline
from baton.plan.settings import PlanSettings
from baton.plan.shape import LLAMA_8B, read_shape
from baton.proto.errors import SetupError
from baton.services.common.settings import BALANCED_GAP_MS, GatewaySettings
from baton.services.router.balance.forecast import Layout
from baton.services.router.balance.traffic import Targets
from baton.tables import print_table

MOST_SPLITS = 7
TRACE_REQUESTS = 500
MADE_UP_SECONDS, MADE_UP_REQUESTS = 40, (200, 2000)
LOAD_SHARE = 0.85  # of the forecast's highest rate, at which a made-up load is simulated
TIE = 0.01  # a simpler layout is recommended unless another serves so much more of the requests
_NO_LIMIT_MS = 10**9


@dataclass(frozen=True)
class _Result:
    option: Option
    layout: Layout
    flags: str
    run: Run

    @property
    def good(self) -> float:
        return round((self.run.goodput_per_s or 0) * self.run.seconds) / self.run.completed

    @property
    def rank(self) -> tuple[float, float]:
        return self.good, -self.run.latency_ms.mean if self.run.latency_ms else 0


def run_plan(path: Path | None, settings: PlanSettings, objectives: Objectives) -> None:
    if not any(vars(objectives).values()):
        defaults = GatewaySettings.max_ttft_ms, BALANCED_GAP_MS
        objectives = Objectives(max_ttft_ms=defaults[0], max_gap_ms=defaults[1])
    ttft, gap = objectives.max_ttft_ms or _NO_LIMIT_MS, objectives.max_gap_ms or _NO_LIMIT_MS
    targets = Targets(ttft / 1000, gap / 1000)
    if path:
        if settings.rate:
            raise SetupError("a trace has its own arrivals: give --speed in place of --rate")
        trace = read_trace(path)[: settings.requests or TRACE_REQUESTS]
        lengths = [each.input_length + max(each.output_length, 1) for each in trace]
        options, subject = _options(settings, sum(lengths) / len(lengths), max(lengths))
        load = f"{len(trace):,} requests of {path.name}"
    else:
        if settings.speed != 1:
            raise SetupError("--speed needs a trace: give --rate")
        means = settings.input_tokens, settings.output_tokens
        options, subject = _options(settings, sum(means), sum(map(longest, means)))
        rate = settings.rate or _high_rate(options, settings, targets, objectives.max_tpot_ms)
        least, most = MADE_UP_REQUESTS
        count = settings.requests or min(max(round(rate * MADE_UP_SECONDS), least), most)
        trace = make_trace([Phase((2 * count + 50) / rate, rate, *means)])[:count]
        load = f"{count:,} requests at {rate:.3g} a second, of {means[0]:,} + {means[1]:,} tokens"

    with Console(stderr=True).status("simulating"):
        results = _compare(options, trace, settings.speed, objectives, targets)
    print(
        f"Simulated, not measured: {load}; {subject}\nObjectives:{_objective_flags(objectives)}\n"
    )
    print_table([_row(result) for result in results])
    _recommend(results, settings, objectives)


def _options(settings: PlanSettings, usual: float, most: int) -> tuple[list[Option], str]:
    """The kinds of worker that hold `most` tokens, and what they are. Prints what fits."""
    if settings.url:
        worker = measured_worker(settings.url, settings.admin_key)
        if most > worker.context:
            raise SetupError(f"a request has {most:,} tokens; {worker.context:,} would fit")
        subject = f"{settings.cards} workers like those at {settings.url}"
        unknown = ", which have sent no KV yet, so that hand-overs count as free"
        return [Option(worker, settings.cards)], subject + unknown * (worker.transfer_rate > 1e18)

    card, model = settings.chosen_card(), LLAMA_8B
    if settings.model:
        kv_bytes = 1 if settings.kv_cache_dtype == "fp8" else 2
        model = read_shape(settings.model, settings.quantization, kv_bytes)
    subject, ways = (
        f"{model.name} on {settings.cards} {card.name}",
        rooflines(model, card, settings, most),
    )
    print(f"Estimated, not measured: {subject}\n")
    print_table([_fit_row(way, usual, most) for way in ways])
    print()
    if not (fitting := [way for way in ways if way.context >= most]):
        if context := max(way.context for way in ways):
            raise SetupError(f"a request has {most:,} tokens; {context:,} would fit")
        raise SetupError(
            f"the weights, {model.weight_bytes / 1e9:,.0f} GB, do not fit: try more --cards, a "
            "larger --card, or quantised weights"
        )
    return [
        Option(way.worker(usual, settings.link_gbps), settings.cards // way.cards, way.tp)
        for way in fitting
    ], subject


def _fit_row(way: Roofline, usual: float, most: int) -> dict[str, str]:
    name = f"TP {way.tp}" + f", DP {way.replicas} with shared experts" * (way.replicas > 1)
    sequences = way.replicas * way.pool_bytes // way.sequence_bytes(usual)
    figures = {
        "KV GB\na card": f"{way.pool_bytes / 1e9:,.1f}",
        "longest\ncontext": f"{way.context:,}",
        "sequences\nin its KV": f"{sequences:,.0f}",
        "ms a token,\nalone": f"{1000 * way.token_seconds(usual):.2f}",
        "prompt tokens\na second": f"{way.prompt_rate(usual):,.0f}",
    }
    return {
        "a worker": name,
        "fits": "yes" if way.context >= most else "no",
        "weights GB\na card": f"{way.weight_bytes / 1e9:,.1f}",
        **(figures if way.context else dict.fromkeys(figures, "-")),
    }


def _high_rate(
    options: list[Option], settings: PlanSettings, targets: Targets, tpot_ms: float | None
) -> float:
    if tpot_ms:  # the forecast knows only the longest gap, which is about two steps
        targets = targets._replace(gap=min(targets.gap, 2 * tpot_ms / 1000))
    # The forecast does not know that replicas wait for each other.
    apart = [each for each in options if each.worker.replicas == 1] or options
    lengths = settings.input_tokens, settings.output_tokens
    if rate := max(each.most_requests(*lengths, targets) for each in apart):
        return float(f"{LOAD_SHARE * rate:.2g}")
    raise SetupError("even a light load would miss these objectives: loosen them, or give --rate")


def _compare(
    options: list[Option],
    trace: list[TracedRequest],
    speed: float,
    objectives: Objectives,
    targets: Targets,
) -> list[_Result]:
    """Tries `both` workers of each kind, and then splits of the best kind and of the smallest."""

    def simulate(option: Option, layout: Layout, balances: bool = False) -> _Result:
        simulation = Simulation(option.worker, roles_of(layout), targets, balances=balances)
        run = summarize(Level("speed", speed), simulation.run(trace, speed), objectives)
        counts = " ".join(f"--{role} {n}" for role, n in layout._asdict().items() if n)
        return _Result(option, layout, counts + option.flags + " --balance-roles" * balances, run)

    unsplit = [simulate(option, Layout(both=option.count)) for option in options]
    results, best = [], _simplest_best(unsplit)
    for result in unsplit:
        results.append(result)
        option, count = result.option, result.option.count
        if (result is unsplit[0] or result is best) and count > 1:
            steps = {round(count * k / (MOST_SPLITS + 1)) for k in range(1, MOST_SPLITS + 1)}
            results += [simulate(option, Layout(n, count - n)) for n in sorted(steps - {0, count})]
            if option.worker.replicas == 1:
                results.append(simulate(option, result.layout, balances=True))
    return results


def _simplest_best(results: list[_Result]) -> _Result:
    most = max(each.good for each in results)
    return next(each for each in results if each.good >= most - TIE)


def _recommend(results: list[_Result], settings: PlanSettings, objectives: Objectives) -> None:
    print()
    if splits := [each for each in results if not each.layout.both]:
        kind = _simplest_best(splits).option
        split = max((each for each in splits if each.option is kind), key=lambda each: each.rank)
        both = next(each for each in results if each.option is kind)
        print(f"The best split is {split.flags}: {split.good:.1%} of requests meet the objectives.")
        verdict = "as good or better" if both.good >= split.good else "worse"
        print(f"With {both.flags} it is {both.good:.1%}, which is {verdict}.")
        results = [each for each in results if each.layout.both or each is split]
    best = _simplest_best(results)
    flags = best.flags + f" --quantization {settings.quantization}" * bool(settings.quantization)
    flags += " --kv-cache-dtype fp8" * (settings.kv_cache_dtype == "fp8")
    ttft = objectives.max_ttft_ms if "--balance-roles" in flags else None
    flags += _objective_flags(replace(objectives, max_ttft_ms=ttft, max_tpot_ms=None))
    copies = best.option.count * best.option.worker.replicas
    sizes = "" if settings.url else f"TP {best.option.tp}, DP {copies}, "
    print(f"Recommended: {sizes}{'no split' if best.layout.both else best.layout}", end="")
    print(" at first" * ("--balance-roles" in flags) + f", for {best.good:.1%} of requests:\n")
    print(f"  baton up {shlex.quote(settings.model or 'MODEL')} {flags}")
    if best.good < ENOUGH:
        print(f"\nNothing reaches {ENOUGH:.0%}: try more --cards, or looser objectives.")


def _objective_flags(objectives: Objectives) -> str:
    given = vars(objectives).items()
    return "".join(f" --{name.replace('_', '-')} {value:g}" for name, value in given if value)


def _row(result: _Result) -> dict[str, str]:
    run = result.run
    row = {"workers": result.flags, "meet\nobjectives": f"{result.good:.1%}"}
    row["cached"] = f"{(run.cached_tokens or 0) / (run.input_tokens or 1):.0%}"
    for label, spread in {"TTFT": run.ttft_ms, "TPOT": run.tpot_ms, "gap": run.gap_ms}.items():
        row[f"{label}\np50 ms"] = f"{spread.p50:,.1f}" if spread else "-"
        row[f"{label}\np99 ms"] = f"{spread.p99:,.1f}" if spread else "-"
    return row
