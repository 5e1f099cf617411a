"""Decides how many tokens to draft for each sequence, from what was accepted and what it costs."""

import numpy as np

from baton.engine.config import MAX_DRAFT_TOKENS
from baton.engine.scheduling.sequence import Sequence
from baton.engine.speculation.costs import Floats, Ints, StepCosts
from baton.engine.speculation.proposer import CATCH_UP_TOKENS, Offer, Proposer
from baton.proto.steps import Span

LEVELS = 17  # of evidence; more counts as the highest
PRIOR_TRIALS = 8  # how many trials a proposer's prior chance is worth
OWN_PRIOR_DRAFTS = 2
# Records fade at every decision, so that what was given up is tried again.
SHARED_FADE, OWN_FADE = 0.998, 0.95
LEAST_GAIN = 1.03  # a predicted gain below this is within the error of the prediction
FEW_UNREAD_TOKENS = 32  # as many as a run of steps leaves
FIRST_PASS_TOKENS = MAX_DRAFT_TOKENS + 1  # the most that a proposer reads in the act of drafting
READS_A_STEP = 512  # tokens that a proposer catches up by in a step; other sequences wait for it
# Catching up must pay within as many more tokens as the answer has so far, or this many.
LEAST_HORIZON = 128


class Speculator:
    """Chooses each step's drafts. Without `costs`, it takes all that there is room for."""

    def __init__(self, proposer: Proposer, costs: StepCosts | None = None) -> None:
        self.proposer, self._costs = proposer, costs
        self.drafted_by_position = [0] * proposer.most_drafts
        self.accepted_by_position = [0] * proposer.most_drafts
        self._tried, self._accepted = np.zeros(LEVELS), np.zeros(LEVELS)

    def choose(
        self, decodes: list[Sequence], room: int, tokens: int, steps: int
    ) -> dict[Sequence, Offer]:
        """Chooses at most `room` drafts in all, for a step of `tokens` tokens without them."""
        most = self.proposer.most_drafts
        if not most or room <= 0:
            return {}
        # Catching up pays over many steps, and beside prompts their batch is not known yet.
        waits = self._costs is not None and tokens > len(decodes)
        ready = [seq for seq in decodes if not (waits and self._is_behind(seq))]
        if not (offers := self._offers(ready, steps)):
            return {}
        # Each draft is worth the chance that it and all before it are accepted.
        worth = self._chances(offers).cumprod(axis=1)
        if self._costs is None:
            chosen = _best_first(worth, room)
        else:
            chosen = self._paying(self._costs, list(offers), worth, room, tokens, len(decodes))
        counts = np.bincount(chosen // most, minlength=len(offers)).tolist()
        taken, left = {}, READS_A_STEP
        for (seq, offer), count in zip(offers.items(), counts, strict=True):
            if count and not self._is_behind(seq):
                taken[seq] = offer._replace(drafts=count)
            elif count and left:
                taken[seq] = Offer(0, reads=min(seq.draft_lag, left))
                left -= taken[seq].reads
        return taken

    def reads_with(self, seq: Sequence, span: Span) -> int:
        """How many tokens the proposer reads when the target is fed this part of a prompt.

        `auto` leaves a prompt unread until drafts would pay, unless it is for another worker.
        """
        later = self._costs is not None and self.proposer.keeps_kv and not seq.hands_over
        return 0 if later else seq.draft_lag + span.offset + span.count

    def note_scheduled(self, seq: Sequence, span: Span) -> None:
        """Moves `draft_lag` to after this span, which is already in flight."""
        seq.draft_lag -= span.draft_reads
        if span.choices:
            # A step may add no token, and the lag must not grow back over tokens already read.
            longest = max(seq.num_computed_tokens + seq.num_in_flight_tokens + 1, len(seq.tokens))
            lag = self.proposer.lag_after(seq.draft_lag, span.drafts)
            seq.draft_lag = min(lag, longest - seq.num_draft_computed_tokens)

    def note_outcome(self, seq: Sequence, offer: Offer, drafts: int, accepted: int) -> None:
        hits, expected = seq.draft_record
        for position in range(drafts):
            self.drafted_by_position[position] += 1
            self.accepted_by_position[position] += position < accepted
            if position <= accepted:  # a draft after a wrong one was never put to the test
                level = min(offer.evidence + position, LEVELS - 1)
                expected += float(self._chance(self._accepted[level], self._tried[level]))
                self._tried[level] += 1
                self._accepted[level] += position < accepted
        seq.draft_record = (hits + accepted, expected)

    def note_time(self, spans: list[Span], seconds: float) -> None:
        if self._costs is not None and not any(s.is_prompt or s.draft_reads for s in spans):
            self._costs.correct(spans, seconds)

    def _is_behind(self, seq: Sequence) -> bool:
        return self.proposer.keeps_kv and seq.draft_lag > FIRST_PASS_TOKENS

    def _paying(
        self,
        costs: StepCosts,
        seqs: list[Sequence],
        worth: Floats,
        room: int,
        tokens: int,
        decodes: int,
    ) -> Ints:
        """The drafts that give the least time a token, as indices into `worth.flat`.

        The time is a mean over the sequences, so that one with easy text cannot tax all the others.
        """
        first_feeds = self.proposer.lag_after(1, 1)
        # Time spent on prompts is not saved by drafts, so they count only for what they add.
        prompts = float(costs.forward(tokens) - costs.forward(decodes))
        plain = decodes / (float(costs.forward(decodes)) + costs.rest)
        # A sequence that drafts pays off its catching up with each token that it gets.
        unread = [max(seq.draft_lag - first_feeds, 0) * self.proposer.keeps_kv for seq in seqs]
        toll = costs.reading(np.array(unread) / [_horizon(seq) for seq in seqs])[:, None]
        gain = worth.sum(axis=1, keepdims=True)
        after = 1 + worth.cumsum(axis=1)
        saved = 1 / (after - worth) - 1 / after  # of a step, for each token of that sequence
        order = _best_first(saved * np.maximum(1 - toll * plain * (1 + gain) / gain, 0), room)

        owners, depths = np.divmod(order, worth.shape[1])
        gains = worth[owners, depths]
        seconds = costs.predict(tokens, decodes, depths, first_feeds)[1:] - prompts
        seconds += np.cumsum(toll[owners, 0] * (gains + (depths == 0)))
        steps = 1 - saved[owners, depths].cumsum() / decodes
        return order[: np.append(plain * LEAST_GAIN, decodes / (steps * seconds)).argmax()]

    def _offers(self, decodes: list[Sequence], steps: int) -> dict[Sequence, Offer]:
        offers, behind = {}, 0
        for seq in decodes:
            count = min(self.proposer.most_drafts, seq.max_samples_left - 1)
            lagging = (unread := self.proposer.unread(seq)) > FEW_UNREAD_TOKENS
            count = seq.guide.drafts_in_time(count) if seq.guide else count
            if count < 1 or (lagging and behind >= CATCH_UP_TOKENS):
                continue
            behind += unread * lagging
            if offer := self.proposer.offer(seq, count, steps):
                offers[seq] = offer
        return offers

    def _chances(self, offers: dict[Sequence, Offer]) -> Floats:
        """`[offers, most drafts]`: the chance that a draft is accepted if those before it are."""
        self._tried *= SHARED_FADE
        self._accepted *= SHARED_FADE
        for seq in offers:
            seq.draft_record = (seq.draft_record[0] * OWN_FADE, seq.draft_record[1] * OWN_FADE)
        facts = np.array([(o.drafts, o.evidence, *seq.draft_record) for seq, o in offers.items()])
        count, evidence, hits, expected = facts.T[:, :, None]
        position = np.arange(self.proposer.most_drafts)
        level = np.minimum(evidence + position, LEVELS - 1).astype(int)
        # Some requests are easier than others: each scales the shared estimate by its own record.
        own = (hits + OWN_PRIOR_DRAFTS) / (expected + OWN_PRIOR_DRAFTS)
        chances = np.minimum(self._chance(self._accepted, self._tried)[level] * own, 0.99)
        return np.where(position < count, chances, 0)

    def _chance(self, accepted: Floats, tried: Floats) -> Floats:
        return (accepted + self.proposer.prior_chance * PRIOR_TRIALS) / (tried + PRIOR_TRIALS)


def _best_first(worth: Floats, room: int) -> Ints:
    return np.argsort(-worth, axis=None, kind="stable")[: min(room, np.count_nonzero(worth))]


def _horizon(seq: Sequence) -> int:
    """The number of tokens that `seq` is expected still to generate."""
    return min(seq.max_samples_left, max(len(seq.tokens) - seq.prompt_length, LEAST_HORIZON))
