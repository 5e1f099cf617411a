"""Keeps the balancer from flapping: says how soon one layout may follow another."""

import math

from baton.services.router.balance.forecast import NO_WORKERS, Layout

SETTLE_SECONDS = 3.0  # after a change, until the requests that it disturbed have been counted
# The time from one change to the next. Before a split it doubles whenever a split was short-lived,
# so a fleet whose load swings quickly rests unsplit, which suits any load.
LEAST_HOLD_SECONDS, MOST_HOLD_SECONDS, SHORT_LIFE_SECONDS = 10.0, 320.0, 30.0


class Hold:
    """Follows what the workers report, so that a gateway which takes over holds as long."""

    def __init__(self) -> None:
        self.layout, self.since = NO_WORKERS, -math.inf
        self._seconds = LEAST_HOLD_SECONDS
        self._changed = -math.inf  # as `since`, but not when only `both` workers came or went
        self._gained = 0  # the prefill workers of the last change, if that was between two splits
        self._is_guess = False

    def may_change(self, now: float) -> bool:
        return now - self._changed >= LEAST_HOLD_SECONDS

    def may_split(self, split: Layout, now: float) -> bool:
        is_over = self._seconds == LEAST_HOLD_SECONDS or now - self.since >= self._seconds
        return is_over or self._goes_on(split)

    def note(self, layout: Layout, now: float, is_used: bool, has_opened: bool) -> None:
        """Takes a new layout. `has_opened` says that a split was proposed before any request."""
        life, old = now - self.since, self.layout
        # A split that gives way to another may have lasted only because it was held.
        earned = life - (self._seconds - LEAST_HOLD_SECONDS) * layout.is_split
        # With a shorter life, it was only part of one change. Unused, it saw workers join.
        is_short = life > SETTLE_SECONDS and earned < SHORT_LIFE_SECONDS and is_used
        if life > 2 * MOST_HOLD_SECONDS or (old.is_split and earned > MOST_HOLD_SECONDS / 2):
            self._seconds = LEAST_HOLD_SECONDS
        elif old.is_split and is_short and not (self._is_guess or self._goes_on(layout)):
            self._seconds = min(2 * self._seconds, MOST_HOLD_SECONDS)
        # A fleet that is first seen all `both` is not held. Had another gateway only just made it
        # so, that one's lease would keep this one from acting. Nor is the opening, a mere guess.
        self._is_guess = has_opened and not is_used
        if not self._is_guess and any(each.prefill or each.decode for each in (layout, old)):
            self._changed = now
        is_move = old.is_split and layout.is_split and sum(layout) == sum(old)
        self._gained = (layout.prefill - old.prefill) * is_move
        self.layout, self.since = layout, now

    def _goes_on(self, layout: Layout) -> bool:
        """True if `layout` moves a split further the way that it last moved, which is no swing."""
        return layout.is_split and (layout.prefill - self.layout.prefill) * self._gained > 0
