import itertools
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from baton.services.common.settings import Routing
from baton.services.router.costs import Candidate, Demand
from baton.services.router.policy import Policy, Route
from tests.services.router.support import worker_info

ROLES = {"p": "prefill", "d": "decode", "b": "both"}
DEMAND = Demand(tokens=1000, new_tokens=100)


def worker(name, fingerprint="weights", max_model_len=10_000, free_tokens=100_000, **state):
    info = worker_info(name, ROLES[name[0]], fingerprint=fingerprint, max_model_len=max_model_len)
    state.setdefault("on_device", state.get("cached_tokens", 0))
    return Candidate(info=info, free_tokens=free_tokens, **state)


def route(*candidates, tokens=1000, new_tokens=100, local_below=0, routing="ttft"):
    demand = Demand(tokens=tokens, new_tokens=new_tokens)
    return Policy(routing, local_below).choose(demand, candidates)


def take(policy, *candidates):
    policy.note(chosen := policy.choose(DEMAND, candidates))
    return chosen


def test_the_longest_cached_prefix_wins_among_equally_loaded_workers():
    prefillers = [worker(f"p{cached}", cached_tokens=cached) for cached in (0, 800, 400)]
    assert route(*prefillers, worker("d")) == Route("d", "p800")


@pytest.mark.parametrize(
    ("state", "is_chosen"),
    [
        ({"sequences": 0, "queued_tokens": 9000}, True),  # its steps are full
        ({"sequences": 1, "queued_tokens": 3000}, True),
        ({"sequences": 1, "queued_tokens": 5000}, False),
        ({"sequences": 1, "queued_tokens": 3000, "full_rate": 30_000}, False),  # a slower card
        ({"sequences": 1, "queued_tokens": 3000, "full_rate": 0}, False),  # it took no trials
    ],
)
@pytest.mark.parametrize("role", "bdp")
def test_a_worker_that_also_answers_is_not_judged_by_its_latest_steps(role, state, is_chosen):
    usual = {"full_rate": 60_000, "sequences": 1, "queued_tokens": 4000}
    lucky, unlucky = worker(f"{role}1", prefill_rate=30_000, **usual), usual | state
    chosen = route(lucky, worker(f"{role}2", prefill_rate=10_000, **unlucky), tokens=8000)
    assert (chosen.worker == f"{role}2") == is_chosen


def test_a_prefix_on_disk_attracts_a_job_only_if_reading_beats_computing():
    def source(disk_rate, *others):
        stored = worker(
            "p-disk", on_disk=800, prefill_rate=1000, disk_rate=disk_rate, queued_tokens=99
        )
        return route(stored, worker("p-idle", prefill_rate=1000), *others, worker("d"))

    assert [source(rate).source for rate in (0, 5000, 900)] == ["p-disk", "p-disk", "p-idle"]
    assert (source(5000).computed_tokens, source(900).lender) == (200, None)
    assert source(5000, worker("p-memory", cached_tokens=800)).source == "p-memory"


def test_a_cached_prefix_outweighs_a_short_queue_but_not_a_long_one():
    for queued, chosen in [(1000, "p-holder"), (9000, "p-idle")]:
        holder = worker("p-holder", cached_tokens=800, queued_tokens=queued)
        assert route(worker("p-idle"), holder, worker("d")).source == chosen


def test_a_quicker_worker_is_worth_a_longer_queue():
    slow = worker("p-slow", prefill_rate=10_000)
    for queued, chosen in [(2500, "p-quick"), (3500, "p-slow")]:
        quick = worker("p-quick", prefill_rate=40_000, queued_tokens=queued)
        assert route(slow, quick, worker("d")).source == chosen


def test_a_prefix_in_host_memory_is_worth_a_little_less():
    hosted = worker("p-host", cached_tokens=800, on_device=0)
    for on_device, chosen in [(800, "p-device"), (480, "p-host")]:
        other = worker("p-device", cached_tokens=on_device)
        assert route(hosted, other, worker("d")).source == chosen


def test_a_prefix_is_fetched_from_whoever_has_most_of_it():
    fleet = worker("p", cached_tokens=160), worker("d1", cached_tokens=480)
    chosen = route(*fleet, worker("d2", cached_tokens=960, sequences=99))
    assert (chosen, chosen.lender) == (Route("d1", "p"), "d2")
    assert (chosen.stored_tokens, chosen.computed_tokens) == (840, 40)


def test_a_prefix_in_host_memory_is_fetched_unless_nearly_as_much_is_on_a_device():
    hosted = worker("d-host", cached_tokens=960, on_device=0)
    for on_device, lender, computed in [(480, "d-host", 40), (880, "d-device", 120)]:
        chosen = route(
            worker("p"), hosted, worker("d-device", cached_tokens=on_device), new_tokens=1
        )
        assert (chosen.lender, chosen.computed_tokens) == (lender, computed)


@pytest.mark.parametrize(
    "holder",
    [
        {"cached_tokens": 176},
        {"cached_tokens": 960, "on_device": 0, "transfer_rate": 1100, "prefill_rate": 1000},
        {"pending_tokens": 960},
        {"cached_tokens": 960, "fingerprint": "other"},
        {"cached_tokens": 960, "transfer_rate": 900, "prefill_rate": 1000},
    ],
)
def test_nothing_is_fetched_that_is_little_or_not_there_or_slower_than_computing(holder):
    chosen = route(worker("p", cached_tokens=160), worker("d", **holder), new_tokens=1)
    assert (chosen, chosen.lender, chosen.computed_tokens) == (Route("p"), None, 840)


def test_a_hot_prefix_spreads_by_being_fetched():
    for pending, expected in [(0, ("p1", None)), (800, ("p2", "p1"))]:
        holder = worker("p1", cached_tokens=800, pending_tokens=pending, queued_tokens=1000)
        chosen = route(holder, worker("p2"), worker("d"))
        assert (chosen.source, chosen.lender) == expected


def test_a_short_shared_prefix_does_not_leave_the_other_caches_empty():
    policy, fleet = Policy(), (worker("p1", cached_tokens=96), worker("p2"), worker("d"))
    sources = [take(policy, *fleet).source for _ in range(8)]
    assert (sources[0], set(sources)) == ("p1", {"p1", "p2"})


def test_a_new_worker_is_not_flooded():
    policy, old = Policy("ttft", 0), (worker("p-old"), worker("d"))
    for _ in range(1000):
        take(policy, *old)
    assert take(policy, *old, worker("p-new", queued_tokens=1000)).source == "p-new"
    assert take(policy, *old, worker("p-new", queued_tokens=8000)).source == "p-old"


@pytest.mark.parametrize(
    ("tokens", "queued", "sequences", "local"),
    [
        (20, 0, 0, True),  # quicker than the messages of a hand-over
        (20, 0, 8, False),
        (500, 0, 0, False),
        (100, 8000, 8, True),
        (500, 8000, 8, False),
        (1000, 8000, 0, False),
    ],
)
def test_by_default_a_decode_worker_prefills_only_when_clearly_quicker(
    tokens, queued, sequences, local
):
    prefill = worker("p", prefill_rate=40_000, queued_tokens=queued)
    pair = prefill, worker("d", sequences=sequences)
    assert route(*pair, tokens=tokens, local_below=None) == Route("d", None if local else "p")
    assert route(*pair, tokens=tokens, local_below=0) == Route("d", "p")


def test_round_robin_takes_turns_and_least_load_takes_the_idlest():
    fleet = [worker("p1", queued_tokens=9000), worker("p2"), worker("p3", queued_tokens=10)]
    fleet += [worker("d1", sequences=9), worker("d2")]
    policy = Policy("round-robin")
    expected = [Route(f"d{n % 2 + 1}", f"p{n % 3 + 1}") for n in range(7)]
    assert [take(policy, *fleet) for _ in expected] == expected
    assert route(*fleet, routing="least-load") == Route("d2", "p2")


def test_round_robin_alternates_between_a_pair_and_a_both_worker():
    policy, fleet = Policy("round-robin"), (worker("p"), worker("d"), worker("b"))
    assert [take(policy, *fleet) for _ in range(4)] == [Route("d", "p"), Route("b")] * 2


@pytest.mark.parametrize("routing", get_args(Routing))
@pytest.mark.parametrize("overlap", [1, 8])
def test_every_policy_uses_every_worker_of_any_mix_of_roles(routing, overlap):
    for counts in itertools.product(range(4), repeat=3):
        names = [
            f"{role}{n}" for role, count in zip("pdb", counts, strict=True) for n in range(count)
        ]
        policy, routes = Policy(routing), []
        # A lone job is never worth a hand-over from a `both` worker that could just go on with it.
        if routing == "ttft" and overlap == 1 and counts[1] and counts[2] and not counts[0]:
            continue
        for _ in range(8 * len(names)):
            running = [each.worker for each in routes[::-1][: overlap - 1]]
            fleet = [worker(name, sequences=running.count(name)) for name in names]
            routes.append(take(policy, *fleet))
        assert {name for r in routes for name in (r.worker, r.source) if name} == set(names), counts


def test_the_decode_worker_is_chosen_by_room_then_by_load_and_cached_prefix():
    def decoder(*candidates):
        return route(worker("p"), *candidates).worker

    assert decoder(worker("d1", sequences=3), worker("d2", sequences=2)) == "d2"
    assert decoder(worker("d1"), worker("d2", cached_tokens=500)) == "d2"
    assert decoder(worker("d1", cached_tokens=992, sequences=9), worker("d2")) == "d2"
    assert decoder(worker("d1", free_tokens=500), worker("d2", sequences=9)) == "d2"
    assert decoder(worker("d1", free_tokens=100), worker("d2", free_tokens=500)) == "d2"


def test_one_token_needs_no_decode_worker():
    holder = worker("p2", cached_tokens=16)
    assert route(worker("d"), worker("p1"), holder, new_tokens=1) == Route("p2")
    assert route(worker("d"), new_tokens=1) == Route("d")


def test_with_no_worker_of_a_role_the_others_serve_whole_requests():
    assert route(worker("d1", queued_tokens=50), worker("d2")) == Route("d2")
    assert route(worker("p1"), worker("p2", cached_tokens=64)) == Route("p2")


def test_a_both_worker_serves_whole_requests_and_stands_in_for_a_missing_role():
    assert route(worker("b1"), worker("b2", cached_tokens=800, sequences=1)) == Route("b2")
    assert route(worker("p"), worker("d", sequences=5), worker("b")) == Route("b")
    assert route(worker("p"), worker("d"), worker("b", sequences=5)) == Route("d", "p")
    assert route(worker("d"), worker("b", sequences=5)) == Route("d", "b")
    assert route(worker("p"), worker("b", queued_tokens=2000)) == Route("b", "p")


def test_local_prefill_counts_the_tokens_that_the_decode_worker_lacks():
    pair = worker("p"), worker("d", cached_tokens=960)
    assert route(*pair, local_below=41) == Route("d")
    assert route(*pair, local_below=40) == Route("d", "p")
    assert route(worker("p"), worker("d", cached_tokens=1000)) == Route("d", "p")


def test_only_workers_with_equal_fingerprints_are_paired():
    other = worker("p-other", fingerprint="other", cached_tokens=992)
    assert route(other, worker("p"), worker("d")) == Route("d", "p")
    assert route(other, worker("d")) == Route("d")


def test_a_worker_whose_context_is_too_short_is_left_out():
    assert route(worker("p"), worker("d", max_model_len=1100)) == Route("d", "p")
    assert route(worker("p"), worker("d", max_model_len=1099)) == Route("p")
    assert route(worker("p", max_model_len=1001), worker("d")) == Route("d", "p")
    assert route(worker("p", max_model_len=1000), worker("d")) == Route("d")
    assert route(worker("d", max_model_len=1099)) is None


def test_workers_that_refused_come_last_but_keep_their_role():
    refused = worker("p1", cached_tokens=992, refusals=1), worker("d1", refusals=1)
    assert route(*refused, worker("p2"), worker("d2", sequences=50)) == Route("d2", "p2")
    assert route(*refused) == Route("d1", "p1")


fleets = st.lists(
    st.fixed_dictionaries(
        {
            "role": st.sampled_from("pdb"),
            "fingerprint": st.sampled_from("xy"),
            "max_model_len": st.sampled_from([1000, 1050, 2000]),
            "cached_tokens": st.integers(0, 1000),
            "prefill_rate": st.sampled_from([0, 100, 1e5]),
            "transfer_rate": st.sampled_from([0, 100, 1e7]),
            "queued_tokens": st.integers(0, 5000),
            "sequences": st.integers(0, 9),
            "free_tokens": st.integers(-100, 3000),
            "refusals": st.integers(0, 1),
        }
    ),
    max_size=5,
).map(lambda rows: [worker(f"{row.pop('role')}{n}", **row) for n, row in enumerate(rows)])


@given(
    fleets,
    st.sampled_from([1, 100]),
    st.sampled_from([None, 0, 500]),
    st.sampled_from(["ttft", "least-load", "round-robin"]),
)
def test_any_fleet_that_can_serve_a_job_gets_a_route_that_works(fleet, new_tokens, below, routing):
    infos = {candidate.info.id: candidate.info for candidate in fleet}
    able = {name for name, info in infos.items() if info.max_model_len >= 1000 + new_tokens}
    chosen = route(*fleet, new_tokens=new_tokens, local_below=below, routing=routing)
    assert (chosen is not None) == bool(able)
    if chosen is not None:
        computing = chosen.source or chosen.worker
        assert chosen.worker in able
        assert infos[computing].max_model_len > 1000
        assert chosen.source != chosen.worker
        assert chosen.lender != computing
        involved = chosen.worker, computing, chosen.lender or computing
        assert len({infos[name].fingerprint for name in involved}) == 1


@pytest.mark.parametrize("below", [64, None])
def test_a_prefix_whose_windows_may_be_missing_keeps_no_prompt_on_a_decode_worker(below):
    plain, busy = worker("d", cached_tokens=992), worker("p", queued_tokens=5000)
    sliding = replace(plain, info=replace(plain.info, drops_old_state=True))
    assert route(busy, plain, local_below=below) == Route("d")
    assert route(busy, sliding, tokens=1000, local_below=below) == Route("d", "p")
