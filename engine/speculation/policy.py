"""Decides how many tokens to draft for each sequence, from what was accepted and what it costs."""

import numpy as np

from baton.engine.sequence import Sequence
from baton.engine.speculation.costs import Floats, StepCosts
from baton.engine.speculation.proposer import CATCH_UP_TOKENS, Offer, Proposer
from baton.proto.steps import Span

LEVELS = 17  # of evidence; more counts as the highest
# What is believed of a draft before any was tried, and how many trials that belief is worth.
PRIOR_CHANCE, PRIOR_TRIALS = 0.5, 8
OWN_PRIOR_DRAFTS = 2
# Records fade at every decision, so that what was given up is tried again.
SHARED_FADE, OWN_FADE = 0.998, 0.95
LEAST_GAIN = 1.03  # a predicted gain below this is within the error of the prediction
FEW_UNREAD_TOKENS = 32  # as many as a run of steps leaves


class Speculator:
    """Without `costs`, it takes every draft that there is room for."""

    def __init__(self, proposer: Proposer, costs: StepCosts | None = None) -> None:
        self.proposer, self._costs = proposer, costs
        self.drafted_by_position = [0] * proposer.most_drafts
        self.accepted_by_position = [0] * proposer.most_drafts
        self._tried, self._accepted = np.zeros(LEVELS), np.zeros(LEVELS)

    def choose(
        self, decodes: list[Sequence], room: int, tokens: int, steps: int
    ) -> dict[Sequence, Offer]:
        """At most `room` drafts in all, for a step that has `tokens` tokens without them."""
        most = self.proposer.most_drafts
        if not most or room <= 0 or not (offers := self._offers(decodes, steps)):
            return {}
        # Each draft is worth the chance that it and all before it are accepted. The best go first.
        worth = self._chances(offers).cumprod(axis=1).flatten()
        order = np.argsort(-worth, kind="stable")[: min(room, np.count_nonzero(worth))]
        if self._costs is not None:
            depth = order % most + 1
            extra = np.arange(1, len(order) + 1)
            seconds = self._costs.predict(
                tokens + extra, np.cumsum(depth == 1), np.maximum.accumulate(depth)
            )
            rates = (len(decodes) + worth[order].cumsum()) / seconds
            plain = len(decodes) / self._costs.predict(tokens, 0, 0)
            order = order[: np.append(plain * LEAST_GAIN, rates).argmax()]
        counts = np.bincount(order // most, minlength=len(offers)).tolist()
        chosen = zip(offers.items(), counts, strict=True)
        return {seq: offer._replace(drafts=count) for (seq, offer), count in chosen if count}

    def note_outcome(self, seq: Sequence, offer: Offer, drafts: int, accepted: int) -> None:
        hits, expected = seq.draft_record
        for position in range(drafts):
            self.drafted_by_position[position] += 1
            self.accepted_by_position[position] += position < accepted
            if position <= accepted:  # a draft after a wrong one was never put to the test
                level = min(offer.evidence + position, LEVELS - 1)
                expected += float(_chance(self._accepted[level], self._tried[level]))
                self._tried[level] += 1
                self._accepted[level] += position < accepted
        seq.draft_record = (hits + accepted, expected)

    def note_time(self, spans: list[Span], seconds: float) -> None:
        if self._costs is not None and not spans[-1].is_prompt:
            self._costs.correct(spans, seconds)

    def _offers(self, decodes: list[Sequence], steps: int) -> dict[Sequence, Offer]:
        offers, behind = {}, 0
        for seq in decodes:
            count = min(self.proposer.most_drafts, seq.draws_left - 1)
            lagging = (unread := self.proposer.unread(seq)) > FEW_UNREAD_TOKENS
            if count < 1 or (lagging and behind >= CATCH_UP_TOKENS):
                continue
            behind += unread * lagging
            if offer := self.proposer.offer(seq, count, steps):
                offers[seq] = offer
        return offers

    def _chances(self, offers: dict[Sequence, Offer]) -> Floats:
        """`[offers, most drafts]`: of each draft, if those before it are accepted."""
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
        chances = np.minimum(_chance(self._accepted, self._tried)[level] * own, 0.99)
        return np.where(position < count, chances, 0)


def _chance(accepted: Floats, tried: Floats) -> Floats:
    return (accepted + PRIOR_CHANCE * PRIOR_TRIALS) / (tried + PRIOR_TRIALS)
