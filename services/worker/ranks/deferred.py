"""The scheduling rank of a pipeline, which obeys its own commands later than the others do.

It is in the last stage. If it ran a step when it launched it, it would wait there for the earlier
stages, and could not give them the next. So it runs a step only when the result is asked for.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from baton.proto.ranks import Command, Expect, Forget
from baton.proto.steps import Moves, StepPlan, StepResult
from baton.services.worker.ranks.local import LocalRank


@dataclass(frozen=True)
class LaterStep:
    plan: StepPlan
    result: Callable[[], StepResult]

    def drafts(self) -> list[int]:
        """In a pipeline they all come from the host."""
        drafted = {patch.row: patch.values for patch in self.plan.drafts}
        tokens: list[int] = []
        for span in self.plan.spans:
            tokens += drafted.get(span.row, [])[: span.drafts] + [0] * len(span.choices)
        return tokens

    def ready(self) -> bool:
        return False


class LaggingRank:
    def __init__(self, rank: LocalRank) -> None:
        self._rank = rank
        self._steps: deque[tuple[StepPlan, list[Command]]] = deque()  # each with what follows it

    def launch(self, plan: StepPlan) -> LaterStep:
        """Results must be asked for in order."""
        self._steps.append((plan, []))
        return LaterStep(plan, self._run_oldest)

    def obey(self, command: Command) -> None:
        # These touch no block of a step in flight, and a sender may count on an `Expect` at once.
        if not self._steps or isinstance(command, Moves | Expect | Forget):
            self._rank.obey(command)
        else:
            self._steps[-1][1].append(command)

    def _run_oldest(self) -> StepResult:
        plan, following = self._steps.popleft()
        pending = self._rank.launch(plan)
        for command in following:
            self._rank.obey(command)
        return pending.result()
