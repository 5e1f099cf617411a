"""The first rank of a pipeline-parallel worker, which defers its own part of each step.

That rank schedules, and also belongs to the last stage. If it ran a step at launch, it would block
on the earlier stages, and could not send them the next step. So it runs a step only when the engine
asks for the result.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from baton.proto.disk import Abandon, Restore
from baton.proto.media import RunTower
from baton.proto.ranks import Command, Expect, Forget
from baton.proto.steps import Moves, StepPlan, StepResult
from baton.services.worker.ranks.local import LocalRank


@dataclass(frozen=True)
class DeferredStep:
    """A launched step that runs when `result` is called."""

    plan: StepPlan
    result: Callable[[], StepResult]

    def drafts(self) -> list[int]:
        """The step's draft tokens, by sample. In a pipeline the plan has them all."""
        drafted = {patch.row: patch.values for patch in self.plan.drafts}
        tokens: list[int] = []
        for span in self.plan.spans:
            tokens += drafted.get(span.row, [])[: span.drafts] + [0] * len(span.choices)
        return tokens

    def ready(self) -> bool:
        return False


class DeferredRank:
    """Wraps a `LocalRank`, and holds each step back until its result is asked for."""

    def __init__(self, rank: LocalRank) -> None:
        self._rank = rank
        # Steps that have not run, each with the commands that came after it.
        self._steps: deque[tuple[StepPlan, list[Command]]] = deque()

    def launch(self, plan: StepPlan) -> DeferredStep:
        """Queues a step. The caller must ask for the steps' results in order."""
        self._steps.append((plan, []))
        return DeferredStep(plan, self._run_oldest)

    def execute(self, command: Command) -> None:
        # These touch no block of a queued step, so they need not wait. An `Expect` must not:
        # the source is asked for the KV right after it.
        if not self._steps or isinstance(
            command, Moves | Expect | Forget | RunTower | Restore | Abandon
        ):
            self._rank.execute(command)
        else:
            self._steps[-1][1].append(command)

    def _run_oldest(self) -> StepResult:
        plan, following = self._steps.popleft()
        pending = self._rank.launch(plan)
        for command in following:
            self._rank.execute(command)
        return pending.result()
