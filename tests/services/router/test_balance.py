"""The balancer's decisions, on the simulated fleet of `baton plan` and on made-up statuses."""

import random
from functools import partial
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from baton.bench.files import TracedRequest
from baton.plan.loads import make_trace
from baton.plan.replay import roles_of
from baton.proto.control import Load, Rates
from baton.services.router.balance.forecast import NO_WORKERS, Forecast, Layout, Prompt, Workload
from baton.services.router.balance.hold import LEAST_HOLD_SECONDS, MOST_HOLD_SECONDS, Hold
from baton.services.router.balance.keeper import LEASE_SECONDS
from baton.services.router.balance.policy import Balancer
from baton.services.router.balance.traffic import Targets, Traffic
from baton.services.router.balance.window import Window, WorkerState, mean_rates
from benchmarks import balance

# An H100's, with Llama-3.1-8B's shape.
RATES = Rates(5.4e-3, 2e-6, 45e-9, 2e-3, 21e-6, 1.1e-9, 8192, 1024, 256, 430_000)
ALL_BOTH = Layout(both=8)
# The same with Qwen3-30B-A3B's, whose every prompt makes a step read all experts.
EXPERT_RATES = Rates(3e-3, 9e-4, 4e-8, 7e-3, 11.6e-6, 1.6e-9, 8192, 1536, 256, 134_000, 0.0215)
TIGHT, LOOSE = Targets(2, 0.013), Targets(2, 0.1)


class Stage:
    """Feeds a balancer the same traffic every second, and follows its changes."""

    def __init__(self, targets, layout=ALL_BOTH, least=NO_WORKERS, rates=RATES):
        self.balancer, self.traffic = Balancer(targets, least), Traffic(targets)
        self.roles = {f"w{n}": role for n, role in enumerate(roles_of(layout))}
        self.layout, self.now, self.changes, self._rates = layout, 0, [], rates

    def run(self, seconds, rate, prompt, output, missing=lambda layout: 0, **state):
        for _ in range(seconds):
            self.now += 1
            for _ in range(rate):
                self.traffic.arrive(prompt, prompt, self.now).note([self.now] * output, prompt)
            tally, load = self.traffic.take(self.now), Load(rates=self._rates, **state)
            tally.misses = round(rate * missing(self.layout))
            members = [WorkerState(name, role, load, 16) for name, role in self.roles.items()]
            if change := self.balancer.decide(self.now, tally, members):
                self.roles |= change.roles
                self.layout = change.layout
                assert sorted(self.roles.values()) == sorted(roles_of(self.layout))
                self.changes.append((self.now, change))
        return self.layout


def unless_split(layout):
    return bool(layout.both)


def test_a_request_misses_once_and_as_soon_as_it_is_overdue():
    traffic = Traffic(Targets(1, 0.1))
    good, paused, late, gone = (traffic.arrive(100, 50, 0) for _ in range(4))
    good.note([0.9, 0.95, 1.04], 100)
    paused.note([0.5], 100)
    paused.note([0.7, 0.9], 100)
    gone.cancel(0.5)
    tally = traffic.take(1.1)
    assert (tally.requests, tally.starts, tally.outputs, tally.misses) == (4, 2, 6, 2)
    late.note([3], 100)
    assert traffic.take(3).misses == 0


def test_the_split_follows_the_load_and_says_why():
    stage = Stage(TIGHT)
    assert stage.run(30, 20, 2000, 10, unless_split).decode >= 1
    assert stage.run(30, 100, 2000, 5, unless_split).prefill >= 5
    assert stage.run(30, 60, 500, 500, unless_split).prefill <= 3
    reason = stage.changes[0][1].reason
    assert "40,000 prompt tokens" in reason
    assert "0% of requests met the objectives with 8 both" in reason


@pytest.mark.parametrize("start", [Layout(both=8), Layout(4, 4), Layout(1, 1, 6), Layout(0, 8)])
def test_no_split_is_chosen_where_none_is_needed(start):
    stage = Stage(LOOSE, start)
    assert stage.run(500 if start == (4, 4, 0) else 20, 5, 2000, 100) == Layout(both=8)
    assert len(stage.changes) == (start != Layout(both=8))
    assert any("wins a tie" in change.reason for _, change in stage.changes) == start.is_split


def test_a_standing_queue_does_not_hide_that_a_layout_fails():
    assert Stage(TIGHT).run(30, 20, 2000, 10, unless_split, queued_tokens=8000).is_split


def test_a_split_that_fails_its_forecast_is_left_and_not_tried_again():
    stage = Stage(TIGHT)
    stage.run(600, 20, 2000, 10, lambda layout: 0.2 if layout.both else 0.7)
    assert [bool(change.layout.both) for _, change in stage.changes] == [False, True]


@pytest.mark.parametrize("prompt_step", [RATES.prompt_step, 11.5e-3])
def test_a_load_that_swings_quickly_makes_ever_fewer_changes(prompt_step):
    """Each phase has a split that serves it, and fails the other phase. `both` misses 40%."""
    stage = Stage(TIGHT, rates=structs.replace(RATES, prompt_step=prompt_step))
    for _ in range(100):
        stage.run(12, 100, 2000, 5, lambda layout: 0.4 if layout.both else layout.prefill < 5)
        stage.run(12, 60, 500, 500, lambda layout: 0.4 if layout.both else layout.decode < 3)
    times = [at for at, _ in stage.changes]
    assert min(b - a for a, b in pairwise(times)) >= LEAST_HOLD_SECONDS
    assert 2 < sum(at <= 600 for at in times) <= 10  # for 50 swings
    rests = [b - a for (a, change), (b, _) in pairwise(stage.changes) if change.layout.both]
    assert all(later > min(1.5 * earlier, MOST_HOLD_SECONDS) for earlier, later in pairwise(rests))
    assert min(rests[-3:]) >= MOST_HOLD_SECONDS


def test_after_a_rise_in_prompts_a_split_waits_for_the_earlier_answers():
    waits = []
    for running in (0, 50):  # on each worker. At 20 requests a second, 50 mean answers of 20 s
        stage = Stage(TIGHT)
        stage.run(15, 20, 20, 10, running=running)
        stage.run(45, 20, 2000, 10, unless_split, running=running)
        waits.append(stage.changes[0][0] - 15)
    assert 0 < waits[0] < 10
    assert waits[1] > 20


def test_an_overloaded_split_does_not_wait_for_the_earlier_answers():
    stage = Stage(LOOSE, Layout(1, 7))
    stage.run(8, 10, 200, 10, running=50)
    stage.run(10, 10, 8000, 10, lambda layout: float(layout == Layout(1, 7)), running=50)
    assert stage.layout.prefill + stage.layout.both > 1


def test_a_fleet_that_begins_unsplit_is_not_held_but_one_that_has_changed_is():
    staged = partial(Stage, TIGHT, rates=structs.replace(RATES, prompt_step=11.5e-3))

    def first_change(stage, missing):
        start = stage.now
        stage.run(30, 40, 2000, 30, missing)
        return stage.changes[0][0] - start

    grown, changed = staged(Layout(both=7)), staged(Layout(4, 4))
    for stage in (grown, changed):
        stage.run(2, 40, 2000, 30, unless_split)
        stage.roles, stage.layout = {f"w{n}": "both" for n in range(8)}, ALL_BOTH
    assert first_change(staged(), unless_split) <= 4
    assert first_change(grown, unless_split) <= 4
    # Another gateway has made these changes.
    assert first_change(changed, unless_split) >= LEAST_HOLD_SECONDS
    assert first_change(staged(Layout(1, 7)), lambda _: 1) >= LEAST_HOLD_SECONDS
    assert LEASE_SECONDS >= LEAST_HOLD_SECONDS


@pytest.mark.parametrize(
    ("gap", "start", "least", "layout"),
    [
        (0.02, ALL_BOTH, NO_WORKERS, Layout(3, 5)),
        (0.02, Layout(both=2), NO_WORKERS, Layout(1, 1)),
        (0.02, ALL_BOTH, Layout(1, 6), Layout(2, 6)),
        (0.02, ALL_BOTH, Layout(4, 5), ALL_BOTH),
        (0.02, Layout(both=1), NO_WORKERS, Layout(both=1)),
        (0.02, Layout(6, 2), NO_WORKERS, Layout(6, 2)),
        (0.03, ALL_BOTH, NO_WORKERS, ALL_BOTH),  # `both` workers can keep it
        (0.006, ALL_BOTH, NO_WORKERS, ALL_BOTH),  # no hand-over can
    ],
)
def test_an_unused_fleet_splits_if_only_that_can_keep_the_gap(gap, start, least, layout):
    stage = Stage(Targets(2, gap), start, least, EXPERT_RATES)
    assert stage.run(1, 0, 0, 0) == stage.run(60, 0, 0, 0) == layout
    assert len(stage.changes) == (layout != start)
    assert all("before any request" in each.reason for _, each in stage.changes)


@pytest.mark.parametrize("prefill", [2, 6])
@pytest.mark.parametrize("order", [1, -1])
def test_a_split_whose_workers_join_one_by_one_stays(prefill, order):
    stage = Stage(Targets(2, 0.02), NO_WORKERS, rates=EXPERT_RATES)
    for name, role in enumerate(roles_of(Layout(prefill, 8 - prefill))[::order]):
        stage.roles[str(name)] = role
        stage.run(2, 0, 0, 0)
    assert not stage.changes


def test_the_opening_is_not_held_against_the_first_load():
    stage = Stage(Targets(2, 0.02), rates=EXPERT_RATES)
    assert stage.run(2, 0, 0, 0) == Layout(3, 5)
    assert stage.run(6, 28, 8000, 1, lambda layout: layout == (3, 5, 0)) != Layout(3, 5)


def test_a_fleet_that_has_served_does_not_split_for_being_idle():
    stage = Stage(Targets(2, 0.02), rates=EXPERT_RATES)
    stage.run(1, 1, 100, 1)
    assert stage.run(100, 0, 0, 0) == ALL_BOTH


def test_workers_that_join_an_unused_split_do_not_lengthen_its_hold():
    stage = Stage(Targets(2, 0.02), Layout(both=2), rates=EXPERT_RATES)
    for name in "abcdef":
        stage.run(6, 0, 0, 0)
        stage.roles[name] = "both"
    assert stage.run(10, 0, 0, 0) == Layout(3, 5)
    assert stage.run(8, 22, 8000, 10, lambda layout: layout.prefill < 4).prefill > 3


def test_a_split_is_kept_though_its_long_steps_make_short_ones_look_quick():
    stage = Stage(Targets(2, 0.02), Layout(3, 5), rates=EXPERT_RATES)
    assert stage.run(600, 3, 1000, 400) == Layout(3, 5)


def test_a_kind_of_step_is_taken_from_the_workers_that_run_it():
    slow = RATES.with_times([2 * each for each in structs.astuple(RATES)[:6]])
    mean = mean_rates([("prefill", slow), ("decode", RATES), ("decode", RATES)])
    assert (mean.decode_step, mean.prompt_token) == (RATES.decode_step, slow.prompt_token)
    assert mean_rates([("prefill", slow)]) == slow


def test_a_split_moves_no_further_than_it_must():
    stage = Stage(TIGHT, Layout(7, 1))
    stage.run(60, 30, 500, 300, unless_split)
    (layout,) = (change.layout for _, change in stage.changes)
    assert stage.balancer._forecast.best_split(8).prefill < layout.prefill < 7


def test_after_a_jump_in_prompts_a_split_gets_all_that_they_need_at_once():
    stage = Stage(Targets(1.5, 0.02), Layout(1, 7), rates=EXPERT_RATES)
    stage.run(40, 4, 1000, 500, running=5)
    stage.run(5, 24, 8000, 250, lambda layout: float(layout.prefill < 4), running=5)
    ((at, change),) = stage.changes
    assert at <= 43
    assert change.layout.prefill >= 4
    assert "of the prompts alone" in change.reason


def test_both_workers_that_cannot_serve_longer_prompts_do_not_wait_for_the_earlier_answers():
    stage = Stage(Targets(1.5, 0.03), rates=structs.replace(EXPERT_RATES, prompt_step=0.018))
    stage.run(40, 4, 1000, 50, running=50)
    stage.run(6, 28, 8000, 10, unless_split, running=50, queued_tokens=20_000)
    assert stage.layout.prefill >= 5


def test_prompts_alone_never_leave_a_lone_decode_worker_of_eight():
    stage = Stage(Targets(1.5, 0.02), Layout(1, 7), rates=EXPERT_RATES)
    stage.run(40, 4, 1000, 500, running=5)
    assert stage.run(5, 45, 8000, 30, lambda layout: 1, running=5) == Layout(6, 2)


@pytest.mark.parametrize("burst", [[30_000], [1000] * 20])
def test_a_long_prompt_or_a_burst_is_no_shift_of_the_load(burst):
    traffic, window = Traffic(LOOSE), Window(LOOSE.ttft)
    members = [WorkerState("w", "both", Load(rates=RATES), 16)]
    for now in range(30):
        for tokens in [100] * 4 + burst * (now == 27):
            traffic.arrive(tokens, tokens, now)
        seen = window.observe(now, traffic.take(now), members)
    assert now - seen.latest_start > 10


@pytest.mark.parametrize(("prefill", "is_free"), [((6, 4, 2, 1), True), ((2, 4, 2, 4), False)])
def test_only_a_split_that_swings_is_held_for_longer(prefill, is_free):
    *earlier, wanted = (Layout(count, 8 - count) for count in prefill)
    hold = Hold()
    for now, layout in zip((0, 100, 111), earlier, strict=True):
        hold.note(layout, now, is_used=True, has_opened=False)
    assert hold.may_split(wanted, 122) == is_free
    assert hold.may_split(Layout(7, 1), 122) == is_free


def test_a_worker_that_leaves_is_no_move_to_go_on_with():
    hold = Hold()
    for now, layout in zip((0, 20, 40), (Layout(3, 5), Layout(4, 4), Layout(3, 4)), strict=True):
        hold.note(layout, now, is_used=True, has_opened=False)
    assert not hold.may_split(Layout(2, 5), 51)


def test_a_failing_fleet_moves_though_its_requests_come_in_waves():
    stage = Stage(TIGHT)
    for wave in range(12):
        stage.run(4, 0, 2000, 10)
        stage.run(1, 30, 2000, 10, unless_split)
        assert stage.layout.is_split or wave < 5
    assert stage.balancer.workers_needed() < 8


@pytest.mark.parametrize(("queued_tokens", "splits"), [(0, False), (20_000, True)])
def test_both_workers_that_meet_the_objectives_split_only_for_a_queue_that_is_there(
    queued_tokens, splits
):
    stage = Stage(Targets(1.5, 0.03), rates=structs.replace(EXPERT_RATES, prompt_step=0.018))
    assert stage.run(30, 28, 8000, 10, queued_tokens=queued_tokens).is_split == splits


def forecast_of_prompts(rates):
    return Forecast(Workload(24, (Prompt(1, 8000, 8000),), 0, 8000, 8000), rates, LOOSE)


def test_a_split_is_sized_by_full_steps_though_short_ones_make_them_look_quick():
    fitted = structs.replace(EXPERT_RATES, prompt_step=0.019, prompt_token=5.6e-6)
    timed = structs.replace(fitted, full_prompt_step=0.18)  # four such workers serve 23 a second
    assert forecast_of_prompts(fitted).share(Layout(4, 4)) > 0.99
    assert forecast_of_prompts(timed).share(Layout(4, 4)) < 0.01
    assert forecast_of_prompts(timed).share(Layout(5, 3)) > 0.99


def test_decode_workers_need_room_for_the_prompts_that_are_being_computed():
    forecast = forecast_of_prompts(structs.replace(EXPERT_RATES, pool_tokens=20_000))
    assert forecast.share(Layout(7, 1)) < 0.01 < 0.99 < forecast.share(Layout(6, 2))


def test_the_minimums_of_ready_hold():
    stage = Stage(TIGHT, least=Layout(3, 4))
    stage.run(30, 100, 2000, 5, unless_split)
    stage.run(30, 20, 500, 100, unless_split)
    assert {change.layout for _, change in stage.changes} <= {(3, 5, 0), (4, 4, 0), (0, 0, 8)}
    assert stage.layout.prefill


def test_the_workers_needed_follow_the_load():
    needed = []
    for rate in (5, 100, 400, 0):
        stage = Stage(LOOSE)
        stage.run(35, rate, 2000, 10)
        needed.append(stage.balancer.workers_needed())
    # Each prompt takes 44 ms of a card, so 100 a second keep 4.4 cards busy.
    assert needed[0] == needed[3] == 1
    assert 5 <= needed[1] <= 7
    assert 20 <= needed[2] <= 26


def test_a_failing_fleet_never_asks_for_fewer_workers():
    stage = Stage(LOOSE)
    stage.run(35, 5, 2000, 10, lambda layout: 1)
    assert stage.balancer.workers_needed() == 8


times = st.sampled_from([0, 1e-9, 1e-5, 1e-2, 5])


@settings(max_examples=30, deadline=None)
@given(
    st.builds(
        Rates, *[times] * 6, st.just(512), st.just(256), st.just(32), st.sampled_from([16, 10**6])
    ),
    st.sampled_from([Layout(both=1), Layout(1, 1), Layout(both=4), Layout(1, 0, 2)]),
    st.sampled_from([1, 3000]),
    st.sampled_from([1, 50]),
)
def test_any_measurements_give_a_decision(rates, layout, prompt, output):
    stage = Stage(TIGHT, layout, rates=rates)
    assert sum(stage.run(13, 3, prompt, output, lambda _: 1)) == sum(layout)
    assert stage.balancer.workers_needed() >= 1


@pytest.mark.slow
def test_simulated_both_workers_fit_their_steps_to_the_objective():
    trace, targets = make_trace([balance.ANSWERS]), Targets(1.5, 0.025)
    run = balance.simulate(balance.DENSE, trace, ALL_BOTH, targets, balances=True)
    assert all(sample.ended for sample in run.samples)
    assert (run.changes, run.misses < 0.01 * len(trace)) == ([], True)


def test_a_simulated_fleet_splits_where_no_step_with_a_prompt_is_short_enough():
    trace, targets = make_trace(balance.LOADS["experts"][1][:1]), Targets(1.5, 0.02)
    balanced, unsplit = (
        balance.simulate(balance.EXPERTS, trace, ALL_BOTH, targets, balances=b)
        for b in (True, False)
    )
    assert all(sample.ended for sample in balanced.samples)
    assert balanced.changes[0][0] < 0
    assert balanced.misses == 0
    assert unsplit.misses > 0.3 * len(trace)


def test_a_simulated_balancer_that_changes_nothing_has_no_effect():
    trace, targets = make_trace([balance.PROMPTS._replace(seconds=6)]), Targets(1.5, 0.03)
    watched, alone = (
        balance.simulate(balance.DENSE, trace, ALL_BOTH, targets, balances=b) for b in (True, False)
    )
    assert [each.arrivals for each in watched.samples] == [each.arrivals for each in alone.samples]


def test_simulated_workers_keep_the_gap_from_their_first_request():
    trace = make_trace([balance.FEWER_PROMPTS._replace(seconds=5)], 3)
    assert balance.simulate(balance.EXPERTS, trace, ALL_BOTH, Targets(1.5, 0.03)).misses == 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2, 4, 10, 14, 15])
def test_a_simulated_split_stays_ready_for_the_prompts_to_return(seed):
    """Each seed tempts it to fewer prefill workers, during the answers or just after them."""
    worker, phases = balance.LOADS["experts"]
    trace = make_trace(phases, seed)
    run = balance.simulate(worker, trace, ALL_BOTH, Targets(1.5, 0.02), balances=True)
    assert [change.layout for _, change in run.changes] == [Layout(3, 5)]
    assert run.misses < 0.04 * len(trace)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("load", "seed", "fixed"),
    [("expert-prompts", 13, Layout(5, 3)), ("expert-answers", 11, Layout(1, 7))],
)
def test_a_simulated_split_leaves_a_wrong_opening_before_it_costs_much(load, seed, fixed):
    worker, phases = balance.LOADS[load]
    trace, targets = make_trace(phases, seed), Targets(balance.TTFT_SECONDS, 0.02)
    run = balance.simulate(worker, trace, ALL_BOTH, targets, balances=True)
    assert run.changes[-1][1].layout == fixed
    assert run.misses - balance.simulate(worker, trace, fixed, targets).misses < 0.02 * len(trace)


@pytest.mark.slow
@pytest.mark.parametrize("load", ["prompts-first", "answers-first"])
def test_a_simulated_split_follows_a_shift_and_beats_an_even_one(load):
    worker, phases = balance.LOADS[load]
    trace, targets = make_trace(phases), Targets(balance.TTFT_SECONDS, 0.02)
    run = balance.simulate(worker, trace, ALL_BOTH, targets, balances=True)
    assert 2 * run.misses < balance.simulate(worker, trace, Layout(4, 4), targets).misses


@pytest.mark.slow
def test_simulated_both_workers_near_their_capacity_stay_unsplit():
    trace = make_trace(balance.LOADS["answers-first"][1], 102)
    run = balance.simulate(balance.EXPERTS, trace, ALL_BOTH, Targets(1.5, 0.1), balances=True)
    assert (run.changes, run.misses) == ([], 0)


@pytest.mark.slow
def test_simulated_both_workers_ride_out_bursts():
    """On average half of what they can serve, and for seconds at a time more than all of it."""
    rng, now, trace = random.Random(0), 0, []
    while (now := now + rng.expovariate(2.5)) < 200:
        for n in range(rng.randint(1, 15)):
            prompt = min(int(rng.lognormvariate(7.917, 1.1)) + 1, 30_000)
            answer = min(int(rng.lognormvariate(4.611, 0.9)) + 2, 2000)
            trace.append(TracedRequest(1000 * now + 20 * n, prompt, answer, []))
    trace.sort(key=lambda each: each.timestamp)
    run = balance.simulate(balance.EXPERTS, trace, ALL_BOTH, Targets(1.5, 0.1), balances=True)
    assert run.changes == []
    assert 0 < run.misses < 0.05 * len(trace)


@pytest.mark.slow
def test_a_simulated_split_ends_before_answers_outgrow_its_decode_workers():
    trace = make_trace([balance.BRIEF_PROMPTS, balance.EXPERT_ANSWERS._replace(seconds=30)], 2)
    run = balance.simulate(balance.EXPERTS, trace, ALL_BOTH, Targets(1.5, 0.03), balances=True)
    assert [bool(change.layout.both) for _, change in run.changes] == [False, True]
    answers = [each.arrivals for each in run.samples if each.asked_tokens > 100]
    assert sum(any(b - a > 0.03 for a, b in pairwise(each)) for each in answers) < 10
