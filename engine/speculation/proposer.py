"""The interface of everything that drafts tokens."""

from typing import NamedTuple

from baton.engine.scheduling.sequence import Sequence

# About the most tokens that a proposer reads for one step, when it has fallen behind.
CATCH_UP_TOKENS = 2048


class Offer(NamedTuple):
    drafts: int  # for each step
    # How good the grounds are, from 0 up. Each accepted draft counts as one more.
    evidence: int = 0
    # What the proposer expects after the tokens that the host knows, if it drafts on the host.
    tokens: list[int] = []  # noqa: RUF012 (never changed)
    reads: int = 0  # instead of drafting, it catches up by this many tokens


class Proposer:
    """This base proposes nothing."""

    most_drafts = 0
    keeps_kv = False  # if so, it must read every token before it can draft after them
    prior_chance = 0.5  # what is believed of a draft before any was tried

    def unread(self, seq: Sequence) -> int:
        """The tokens that it must read on the host, in `offer`, before it can draft well."""
        return 0

    def offer(self, seq: Sequence, count: int, steps: int) -> Offer | None:
        """Up to `count` drafts for each of the next `steps` steps."""
        return None

    def lag_after(self, lag: int, drafts: int) -> int:
        """How many of a row's last tokens it has yet to read after a step with `drafts` drafts."""
        return 1
