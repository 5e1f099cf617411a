"""Urgent requests go first, and the others are not starved."""

import pytest

from baton.engine import engine as engine_module
from baton.proto.control import Generate
from tests.engine.support import make_engine, random_prompt, request
from tests.support.oracle import greedy_tokens


def finishing_order(engine, first, *later):
    """`later` arrive when `first` has some tokens."""
    order, tokens = [], []
    engine.submit(engine.sequence_for(Generate(job=0, **first)))
    while (outputs := engine.step()) is not None:
        tokens += [
            token
            for output in outputs
            if output.job == output.choice == 0
            for token in output.tokens
        ]
        order += [output.job for output in outputs if output.finish]
        if len(tokens) >= 5 and later:
            for job, fields in enumerate(later, 1):
                engine.submit(engine.sequence_for(Generate(job=job, **fields)))
            later = ()
    assert tokens == greedy_tokens(engine.folder, first["prompt"], first["params"].max_tokens)
    return order


@pytest.fixture(params=[{"max_num_seqs": 1}, {"num_blocks": 6}], ids=["no row", "no blocks"])
def engine(request, tiny_model):
    engine = make_engine(tiny_model, **request.param)
    engine.folder = tiny_model
    return engine


def prompt_with(seed, priority):
    return request(random_prompt(50, seed), 40, priority=priority)


def test_an_urgent_request_preempts_and_equals_keep_their_order(engine):
    later = [prompt_with(1, 0), prompt_with(2, 3), prompt_with(3, -2)]
    assert finishing_order(engine, prompt_with(0, 0), *later) == [3, 0, 1, 2]
    assert engine.load().preemptions == 1


def test_waiting_long_enough_outweighs_priority(engine, monkeypatch):
    monkeypatch.setattr(engine_module, "SECONDS_A_PRIORITY", 1e-6)
    assert finishing_order(engine, prompt_with(0, 3), prompt_with(1, -2)) == [0, 1]
    assert engine.load().preemptions == 0


class Elsewhere:
    computes, begun = True, False

    def begin(self):
        self.begun = True


def add(engine, job, length, max_tokens, source=None, priority=0):
    fields = request(random_prompt(length, job), max_tokens, priority=priority)
    seq = engine.sequence_for(Generate(job=job, **fields))
    seq.source = source
    engine.submit(seq)


def test_a_large_hand_over_is_not_starved_by_later_prompts(tiny_model):
    engine, source = make_engine(tiny_model, num_blocks=32), Elsewhere()
    for turn in range(200):
        if turn % 20 == 0:
            add(engine, turn, 40, 40)
        if turn == 61:
            add(engine, 1000, 400, 4, source)
        engine.step()
    assert source.begun


def test_an_urgent_hand_over_preempts_as_many_as_it_needs_once(tiny_model):
    engine, source = make_engine(tiny_model, num_blocks=32), Elsewhere()
    for job in range(3):
        add(engine, job, 90, 60)
    for turn in range(30):
        if turn == 6:
            add(engine, 9, 330, 4, source, priority=-20)
        engine.step()
    assert source.begun
    assert engine.load().preemptions == 2


@pytest.mark.parametrize("choices", [8, 128])
def test_many_choices_do_not_hold_up_a_short_request(tiny_model, choices):
    engine = make_engine(tiny_model, max_num_seqs=8)
    engine.folder = tiny_model
    many, short = request(random_prompt(20, 0), 16, n=choices), request(random_prompt(9, 1), 2)
    assert finishing_order(engine, many, short) == [1] + [0] * choices


@pytest.mark.parametrize(("n", "priority"), [(32, 0), (1, -5)], ids=["fair share", "priority"])
def test_a_request_that_may_preempt_does_not_wait_out_a_run_of_steps(tiny_model, n, priority):
    engine, steps = make_engine(tiny_model, max_num_seqs=32, decode_steps=16), 0
    for job in range(32 // n):
        fields = request(random_prompt(9, job), 60, n=n)
        engine.submit(engine.sequence_for(Generate(job=job, **fields)))
    while engine.load().running < 32:
        engine.step()
    add(engine, 99, 9, 1, priority=priority)
    while not any(output.job == 99 for output in engine.step()):
        steps += 1
    assert steps < 8
