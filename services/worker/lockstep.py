"""Makes replicas that share experts take every step together.

Each expert layer is a collective of all replicas, so they agree before each step: that there is
one, and on its CUDA graph. A replica without work sleeps until another calls for a step, and then
takes an empty one, in which only its experts work.
"""

import threading
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Protocol, TypeVar

from msgspec.structs import replace

from baton.engine.engine import Executor, Pending
from baton.engine.execution.runner import Runner
from baton.proto.lockstep import LockstepMessage, ReplicaLeft, StepCall, StepOffer, StepStart
from baton.proto.media import RunTower
from baton.proto.steps import GraphSizes, Moves, Span, Steering, StepPlan

# For a replica that lives, but whose engine thread is stuck. A dead one ends the worker at once.
WAIT_SECONDS = 600.0

_Message = TypeVar("_Message")


class Messenger(Protocol):
    """Carries messages between a worker's ranks, in order. Handlers run one at a time."""

    def send(self, rank: int, message: LockstepMessage, /) -> None: ...

    def handle(self, kind: type[_Message], handler: Callable[[_Message], None], /) -> None: ...


class Lockstep:
    """The `Executor` of one replica, around that of its own ranks.

    Whenever its engine has nothing to do, the engine's thread must call `keep_up`. Another thread
    calls `wake` when that has become necessary.
    """

    def __init__(
        self, ranks: Executor, runner: Runner, world: Messenger, wake: Callable[[], None]
    ) -> None:
        self._ranks, self._runner, self._world, self._wake = ranks, runner, world, wake
        shard = runner.rank.shard
        self._replica = shard.replica
        self._first_ranks = [replica * shard.size for replica in range(shard.replicas)]
        self._spans: list[Span] = []  # of the engine's last step
        self._step, self._called_step = 0, -1
        self._starts: SimpleQueue[StepStart] = SimpleQueue()
        self._left: set[int] = set()
        self._news = threading.Event()
        world.handle(StepCall, self._on_call)
        world.handle(StepStart, self._starts.put)
        world.handle(ReplicaLeft, self._on_left)
        if self._replica == 0:
            world.handle(StepOffer, _Conductor(world, self._first_ranks).on_offer)

    def launch(self, plan: StepPlan) -> Pending:
        # A plan that repeats the last spans must name them, since its graph may be another.
        self._spans = plan.spans or self._spans
        return self._launch(replace(plan, spans=self._spans))

    def steer(self, steering: Steering) -> None:
        self._ranks.steer(steering)

    def move(self, moves: Moves) -> None:
        self._ranks.move(moves)

    def run_tower(self, command: RunTower) -> None:
        self._ranks.run_tower(command)

    def keep_up(self) -> None:
        """Takes an empty step if another replica waits. No step of the engine may be in flight."""
        if self._called_step == self._step:
            self._launch(StepPlan(self._runner.rank.idle_decodes(1)))

    def leave(self) -> None:
        """Takes empty steps until all replicas have left. --drain-timeout bounds that."""
        for rank in self._first_ranks:
            self._world.send(rank, ReplicaLeft(self._replica))
        while len(self._left) < len(self._first_ranks):
            self.keep_up()
            self._news.wait()
            self._news.clear()

    def _launch(self, plan: StepPlan) -> Pending:
        self._world.send(0, StepOffer(self._replica, self._runner.graph_sizes(plan.spans)))
        try:
            plan.graphs = self._starts.get(timeout=WAIT_SECONDS).graphs
        except Empty:
            raise TimeoutError(f"another replica has taken no step in {WAIT_SECONDS:g} s") from None
        self._step += 1
        return self._ranks.launch(plan)

    def _on_call(self, call: StepCall) -> None:
        self._called_step = call.step
        self._news.set()
        self._wake()

    def _on_left(self, left: ReplicaLeft) -> None:
        self._left.add(left.replica)
        self._news.set()


class _Conductor:
    """Collects each step's offers. The first offer makes it call the other replicas."""

    def __init__(self, world: Messenger, first_ranks: Sequence[int]) -> None:
        self._world, self._first_ranks = world, first_ranks
        self._step, self._offers = 0, list[GraphSizes]()

    def on_offer(self, offer: StepOffer) -> None:
        self._offers.append(offer.graphs)
        if len(self._offers) == 1:
            for replica, rank in enumerate(self._first_ranks):
                if replica != offer.replica:
                    self._world.send(rank, StepCall(self._step))
        elif len(self._offers) == len(self._first_ranks):
            kinds = zip(*self._offers, strict=True)
            start = StepStart(GraphSizes(*(max(sizes) if all(sizes) else 0 for sizes in kinds)))
            self._step, self._offers = self._step + 1, []
            for rank in self._first_ranks:
                self._world.send(rank, start)
