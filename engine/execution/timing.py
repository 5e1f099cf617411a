"""Measures and estimates step times at start-up, for the step budget and for speculation."""

from collections.abc import Callable

from baton.engine.execution.graphs import bucket_sizes
from baton.engine.execution.pending import Stopwatch
from baton.engine.execution.rank import Rank
from baton.engine.execution.runner import Runner
from baton.engine.execution.state_plan import StateSpecs
from baton.engine.speculation.costs import Curve, StepCosts
from baton.models.spec import ModelSpec
from baton.models.state import KVSpec, LatentSpec
from baton.proto.steps import Span, StepPlan

_ATTENTION_EFFICIENCY = 0.7  # as a fraction of that of the dense products
_CPU_TIMED_SIZES = [1, 2, 4, 6, 8, 12, 16, 24, 32, 64]


def _seconds(rank: Rank, work: Callable[[], object], tries: int = 3) -> float:
    times = []
    for _ in range(tries):
        watch = Stopwatch(rank.device)
        work()
        watch.stop()
        times.append(watch.seconds())
    return min(times)


def time_prompt(runner: Runner, tokens: int) -> float:
    """The seconds of a step that is one prompt of so many tokens."""
    plan = StepPlan([Span(runner.rank.table.idle_row, 0, tokens, 1, is_prompt=True)])
    return _seconds(runner.rank, lambda: runner.launch(plan))


def attention_parity(spec: ModelSpec, states: StateSpecs) -> int:
    """The position at which a token's attention takes as long as its matrix products."""
    flops_a_key = sum(4 * s.num_heads * s.head_dim for s in states if isinstance(s, KVSpec))
    # In the expanded form, a head spends about one operation for each value of a latent.
    flops_a_key += sum(s.num_heads * s.width for s in states if isinstance(s, LatentSpec))
    return int(2 * spec.active_parameter_count * _ATTENTION_EFFICIENCY / max(flops_a_key, 1))


def measure_costs(runner: Runner, most: int) -> StepCosts:
    """Times decode steps and draft passes of up to `most` tokens."""
    forward: dict[int, float] = {}
    draft_pass: dict[int, float] = {}
    rank = runner.rank
    gpu = rank.device.type == "cuda"
    sizes = bucket_sizes(most) if gpu else [size for size in _CPU_TIMED_SIZES if size <= most]
    # Sizes take turns, so that a passing disturbance cannot spoil all tries of one.
    for size in sizes * 3:
        plan, passes = StepPlan(rank.idle_decodes(size)), []
        step = _seconds(rank, lambda: runner.launch(plan), 1)  # noqa: B023
        drafting = _seconds(rank, lambda: passes.append(runner.drafter.rehearse(size)), 1)  # noqa: B023
        forward[size] = min(step, forward.get(size, step))
        one = drafting / passes[0] if passes[0] else 0
        draft_pass[size] = min(one, draft_pass.get(size, one))
    kv_share = runner.drafter.kv_share(runner.state_specs)
    return StepCosts(Curve(forward), Curve(draft_pass), kv_share)
