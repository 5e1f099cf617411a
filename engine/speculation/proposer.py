"""The interface of everything that drafts tokens."""

from typing import NamedTuple

from baton.engine.scheduling.sequence import Sequence

# About the most tokens that a proposer reads for one step, when it has fallen behind.
CATCH_UP_TOKENS = 2048


class Offer(NamedTuple):
    drafts: int  # for each step
    # How strong the match is, from 0 up. Each accepted draft counts as one more.
    evidence: int = 0
    # What the proposer expects after the tokens that the host knows, if it drafts on the host.
    tokens: list[int] = []  # noqa: RUF012 (never changed)
    reads: int = 0  # instead of drafting, it catches up by this many tokens


class Proposer:
    """Proposes draft tokens for sequences. This base class proposes none."""

    most_drafts = 0
    keeps_kv = False  # if True, it must read every token before it can draft the next
    prior_chance = 0.5  # the assumed chance of acceptance, before any draft was tried

    def unread(self, seq: Sequence) -> int:
        """Number of tokens that `offer` must still index on the host for `seq`."""
        return 0

    def offer(self, seq: Sequence, count: int, steps: int) -> Offer | None:
        """Offers up to `count` drafts for each of the next `steps` steps, or nothing."""
        return None

    def lag_after(self, lag: int, drafts: int) -> int:
        """Number of a row's last tokens that are unread after a step with `drafts` drafts."""
        return 1
