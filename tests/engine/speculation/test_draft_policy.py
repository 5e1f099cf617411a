"""How many drafts `auto` asks for, given made-up costs, and what the n-gram index finds."""

import random

import numpy as np
import pytest

from baton.engine.scheduling.sequence import Sequence
from baton.engine.speculation.costs import Curve, StepCosts
from baton.engine.speculation.ngram import SIZES, NgramProposer, SuffixIndex, match
from baton.engine.speculation.policy import READS_A_STEP, Speculator
from baton.engine.speculation.proposer import CATCH_UP_TOKENS, Offer, Proposer
from baton.proto.sampling import SamplingParams
from baton.proto.steps import Span

FREE_UP_TO_8 = {1: 1.0, 8: 1.0, 64: 8.0}


def repeating():
    tokens, params = [1, 2, 3] * 9, SamplingParams(max_tokens=10**6)
    seq = Sequence(
        job=0, choice=0, params=params, tokens=tokens, prompt_length=1, stop_ids=(), hash_root=b""
    )
    seq.num_computed_tokens = len(tokens) - 1
    return seq


def speculator(forward):
    return Speculator(NgramProposer(7), StepCosts(Curve(forward), Curve({1: 0.0})))


def drafted(policy, seqs, accepts, rounds):
    """The drafts of each round, by sequence. `accepts` says whose drafts are right."""
    history = []
    for _ in range(rounds):
        offers = policy.choose(seqs, 1000, len(seqs), 1)
        for seq, offer in offers.items():
            policy.note_outcome(seq, offer, offer.drafts, offer.drafts * accepts(seq))
        history.append([offers[seq].drafts if seq in offers else 0 for seq in seqs])
    return history


def test_it_drafts_while_that_is_free_and_not_when_the_device_is_full():
    policy = speculator(FREE_UP_TO_8)
    assert drafted(policy, [repeating()], lambda seq: True, 20)[-1] == [7]
    assert not any(drafted(policy, [repeating() for _ in range(16)], lambda seq: True, 5)[-1])


def test_the_room_goes_to_the_request_whose_drafts_are_right():
    good, bad = repeating(), repeating()
    history = drafted(speculator(FREE_UP_TO_8), [good, bad], lambda seq: seq is good, 100)
    good_drafts, bad_drafts = map(sum, zip(*history[50:], strict=True))
    assert good_drafts > 4 * bad_drafts


def test_it_gives_up_on_wrong_drafts_and_tries_again_later():
    policy, seqs = speculator({1: 1.0, 8: 2.4}), [repeating()]
    assert sum(map(any, drafted(policy, seqs, lambda seq: False, 1000))) < 60
    assert drafted(policy, seqs, lambda seq: True, 300)[-1] == [7]


def test_the_index_finds_the_latest_place_of_the_longest_indexed_suffix():
    rng, index, tokens = random.Random(0), SuffixIndex(), []
    for _ in range(300):
        tokens += rng.choices([1, 2, 3], [8, 2, 1], k=rng.randint(1, 4))
        ends = (
            [e for e in range(n, len(tokens)) if tokens[e - n : e] == tokens[-n:]] for n in SIZES
        )
        index.extend(tokens, len(tokens))
        assert match(tokens, index)[0] == max(next(filter(None, ends), [0]))


def test_the_index_reads_no_more_for_a_longer_context():
    class Counted(list):
        read = 0

        def __getitem__(self, where):
            found = super().__getitem__(where)
            self.read += len(found) if isinstance(where, slice) else 1
            return found

    def cost(length):
        tokens, index = Counted([1, 2, 3, 4] * length), SuffixIndex()
        index.extend(tokens, len(tokens))
        tokens.append(1)
        tokens.read = 0
        index.extend(tokens, len(tokens))
        match(tokens, index)
        return tokens.read

    assert cost(10) == cost(10_000)


def test_a_long_prompt_is_indexed_over_several_steps_and_once_for_all_choices():
    first, policy = repeating(), Speculator(NgramProposer(7))
    first.tokens *= 300
    first.prompt_length = first.num_computed_tokens = len(first.tokens)
    choices = [first.fork(choice, 1) for choice in range(8)]
    unread = []
    for _ in range(5):
        offers = policy.choose(choices, 1000, 8, 1)
        unread.append(policy.proposer.unread(choices[-1]))
    assert unread[0] == 8101 - CATCH_UP_TOKENS
    assert (unread[-1], len(offers)) == (0, 8)


def test_quick_steps_correct_a_disturbed_start_and_drafts_stay_as_cheap_against_them():
    costs = StepCosts(Curve({1: 3.0, 8: 3.0, 64: 9.0}), Curve({1: 1.5}))
    for _ in range(100):
        costs.correct([Span(0, -1, 1, 1, (0,))], 1.0)
    assert costs.forward([1, 8, 64]).tolist() == pytest.approx([1, 1, 3])
    assert costs.draft_pass(1) == pytest.approx(0.5)


def test_a_prompt_in_the_step_does_not_make_drafts_look_cheap():
    seqs = [repeating() for _ in range(16)]
    assert not speculator(FREE_UP_TO_8).choose(seqs, 1000, 16 + 256, 1)


class SmallModel(Proposer):
    most_drafts, keeps_kv, prior_chance = 4, True, 0.75

    def offer(self, seq, count, steps):
        return Offer(count)

    def lag_after(self, lag, drafts):
        return 2 if drafts else lag + 1


def test_a_draft_model_catches_up_only_where_that_will_pay():
    def offer(unread, tokens_left, prompt_tokens=0):
        costs = StepCosts(Curve(FREE_UP_TO_8), Curve({1: 0.1, 8: 0.1, 64: 0.8}))
        seq = repeating()
        seq.params = SamplingParams(max_tokens=len(seq.tokens) - 1 + tokens_left)
        seq.draft_lag = unread
        return Speculator(SmallModel(), costs).choose([seq], 100, 1 + prompt_tokens, 1).get(seq)

    assert offer(2, 5).drafts > 0
    assert offer(1000, 5) is None
    assert offer(1000, 100) == Offer(0, reads=READS_A_STEP)
    assert offer(1000, 100, prompt_tokens=1) is None
    assert offer(20_000, 10**5) is None  # few answers go on for as long as they may


def test_a_step_is_predicted_as_it_was_seen():
    costs = StepCosts(Curve({1: 10.0}), Curve({1: 1.0}), draft_kv_share=0.5)
    spans = [Span(0, -1, 3, 9, (0,), drafts=2, draft_lag=2), Span(1, -1, 1, 9, (0,))]
    # The target's 4 tokens, the draft's 2 + 1, and attention at 4 a sequence and 2 a draft.
    for _ in range(100):
        costs.correct(spans, 40 + 3 + 8 + 4)
    assert costs.predict(2, 2, np.array([0, 1]), 2) == pytest.approx([28, 42, 55])


@pytest.mark.parametrize("hidden_cost", [0, 0.6])
def test_a_cost_of_drafts_that_padding_does_not_show_is_learnt(hidden_cost):
    """As when each draft reads more experts. Steps are noisy, and a third of drafts are right."""
    policy, seq, rng = speculator(FREE_UP_TO_8), repeating(), random.Random(0)
    seconds = tokens = 0
    for _ in range(1500):
        offer = policy.choose([seq], 1000, 1, 1).get(seq) if rng.random() < 0.7 else None
        drafts = offer.drafts if offer else 0
        accepted = next((at for at in range(drafts) if rng.random() > 1 / 3), drafts)
        if offer:
            policy.note_outcome(seq, offer, drafts, accepted)
        step = (1 + hidden_cost * drafts) * rng.uniform(1, 1.1)
        policy.note_time([Span(0, -1, 1 + drafts, 9, (0,), drafts=drafts)], step)
        seconds, tokens = seconds + step, tokens + 1 + accepted
    assert seconds / tokens / 1.05 < (1.1 if hidden_cost else 0.8)
