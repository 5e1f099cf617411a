"""A replica's ranks, driven from the first. Each gets every command, in the same order."""

from collections.abc import Callable

from baton.engine.engine import Pending
from baton.engine.pooling.runner import PendingVectors
from baton.proto.codec import Decoder, encode
from baton.proto.disk import DiskCommand
from baton.proto.media import RunTower
from baton.proto.ranks import Command, Event, TransferCommand
from baton.proto.steps import Moves, PackedStep, Steering, StepPlan
from baton.proto.weights import WeightsJob
from baton.services.worker.ranks.deferred import DeferredRank
from baton.services.worker.ranks.local import LocalRank, PoolingRank, finish_loading
from baton.services.worker.ranks.setup import RankSetup
from baton.services.worker.ranks.world import World


class _Ranks:
    """`world` is None if this process is the worker's only one."""

    def __init__(self, setup: RankSetup, world: World | None) -> None:
        self.world = world
        self._followers = range(setup.global_rank + 1, setup.global_rank + setup.engine.ranks)

    def _broadcast(self, command: Command | PackedStep) -> None:
        if self.world and self._followers:
            frame = encode(command)
            for rank in self._followers:
                self.world.post(rank, frame)


class RankGroup(_Ranks):
    """The executor of an `Engine`. It loads the first rank, while the others load theirs.

    `notify` gets the ranks' transfer events, from any thread.
    """

    def __init__(
        self, setup: RankSetup, world: World | None, notify: Callable[[Event], None]
    ) -> None:
        super().__init__(setup, world)
        if world:
            events: Decoder[Event] = Decoder(Event)
            world.on_frame = lambda frame: notify(events.decode(frame))
        own = LocalRank(setup, world, notify)
        others = finish_loading(world, own.model.fingerprint, own.endpoints) if world else []
        every = own.endpoints, *filter(None, (others[rank] for rank in self._followers))
        self.model, self.endpoints = own.model, tuple(each.kv for each in every)
        self.media_endpoints = tuple(each.media for each in every if each.media)
        self.core_share = own.core_share
        self._own = DeferredRank(own) if setup.engine.pipeline_parallel_size > 1 else own

    def launch(self, plan: StepPlan) -> Pending:
        self._broadcast(plan)
        return self._own.launch(plan)

    def steer(self, steering: Steering) -> None:
        self.execute(steering)

    def move(self, moves: Moves) -> None:
        self.execute(moves)

    def run_tower(self, command: RunTower) -> None:
        self.execute(command)

    def execute(
        self, command: Steering | Moves | RunTower | WeightsJob | TransferCommand | DiskCommand
    ) -> None:
        self._broadcast(command)
        self._own.execute(command)


class PoolingRanks(_Ranks):
    """The executor of a `PoolingEngine`."""

    def __init__(self, setup: RankSetup, world: World | None) -> None:
        super().__init__(setup, world)
        self.model = PoolingRank(setup, world).model
        if world:
            finish_loading(world, self.model.fingerprint, None)

    def launch(self, step: PackedStep) -> PendingVectors:
        self._broadcast(step)
        return self.model.runner.launch(step)
