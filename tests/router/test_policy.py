from hypothesis import given
from hypothesis import strategies as st

from baton.services.router.policy import Candidate, Demand, Route, choose_route, prefix_matters
from tests.router.support import worker_info

ROLES = {"p": "prefill", "d": "decode", "b": "both"}


def worker(name, fingerprint="weights", max_model_len=10_000, free_tokens=100_000, **state):
    info = worker_info(name, ROLES[name[0]], fingerprint=fingerprint, max_model_len=max_model_len)
    return Candidate(info=info, free_tokens=free_tokens, **state)


def route(*candidates, new_tokens=100, local_below=0):
    return choose_route(Demand(tokens=1000, new_tokens=new_tokens), candidates, local_below)


def test_the_longest_cached_prefix_wins_among_equally_loaded_workers():
    prefillers = [worker(f"p{cached}", cached_tokens=cached) for cached in (0, 800, 400)]
    assert route(*prefillers, worker("d")) == Route("d", "p800")


def test_a_cached_prefix_outweighs_a_short_queue_but_not_a_long_one():
    for queued, chosen in [(1000, "p-holder"), (5000, "p-idle")]:
        holder = worker("p-holder", cached_tokens=800, queued_tokens=queued)
        assert route(worker("p-idle"), holder, worker("d")).source == chosen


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
    assert route(worker("p", max_model_len=1099), worker("d")) == Route("d")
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
            "max_model_len": st.sampled_from([1050, 2000]),
            "cached_tokens": st.integers(0, 1000),
            "queued_tokens": st.integers(0, 5000),
            "sequences": st.integers(0, 9),
            "free_tokens": st.integers(-100, 3000),
            "refusals": st.integers(0, 1),
        }
    ),
    max_size=5,
).map(lambda rows: [worker(f"{row.pop('role')}{n}", **row) for n, row in enumerate(rows)])


@given(fleets, st.sampled_from([1, 100]), st.sampled_from([0, 500]))
def test_any_fleet_that_can_serve_a_job_gets_a_route_that_works(fleet, new_tokens, local_below):
    able = {c.info.id: c.info for c in fleet if c.info.max_model_len >= 1000 + new_tokens}
    chosen = route(*fleet, new_tokens=new_tokens, local_below=local_below)
    assert (chosen is not None) == bool(able)
    if chosen is not None:
        assert chosen.worker in able
        assert chosen.source != chosen.worker
        assert able[chosen.source or chosen.worker].fingerprint == able[chosen.worker].fingerprint

    if not prefix_matters([c.info for c in fleet], local_below):
        for candidate in fleet:
            candidate.cached_tokens = 0
        assert route(*fleet, new_tokens=new_tokens, local_below=local_below) == chosen
