"""Ends a thought that has used up its budget, by leaving the model no other tokens."""

from collections.abc import Callable
from dataclasses import dataclass

from baton.proto.sampling import ThinkingBudget

# At the limit, a character or the marker that opens the thought may be half written. The thought
# then ends at most this many tokens later.
_MOST_DELAY = 8


def budget_positions(budget: ThinkingBudget) -> range:
    """The output positions at which `budget` may force a token."""
    return range(budget.position, budget.position + _MOST_DELAY + len(budget.closing))


@dataclass(frozen=True)
class ThoughtCloser:
    """Forces the tokens that end the model's reasoning once its thinking budget is spent.

    It decides from the output alone, so it works for drafts and after a failover. It compares text,
    because a marker that is not one token can be split in many ways.
    """

    budget: ThinkingBudget
    decode: Callable[[list[int]], bytes]

    def forced_token(self, output: list[int]) -> int | None:
        budget = self.budget
        if len(output) not in budget_positions(budget):
            return None
        for position in range(budget.position, min(len(output), budget.position + _MOST_DELAY) + 1):
            text = self.decode(output[:position]).decode(errors="replace")
            if not budget.is_open:
                text = text.lstrip()
                if budget.start.startswith(text) and text != budget.start:
                    continue
            if not self._is_thinking(text):
                return None
            if not text.endswith("\ufffd") or position == budget.position + _MOST_DELAY:
                written = len(output) - position
                return budget.closing[written] if written < len(budget.closing) else None
        return None

    def _is_thinking(self, text: str) -> bool:
        budget = self.budget
        if budget.may_recur and budget.start in text:
            return budget.end not in text.rpartition(budget.start)[2]
        return (budget.is_open or text.startswith(budget.start)) and budget.end not in text
