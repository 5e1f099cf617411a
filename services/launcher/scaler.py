"""Starts and drains workers of a running `baton up`, as `baton scale` asks."""

import logging
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from baton.proto.control import WorkerRole
from baton.proto.errors import SetupError
from baton.services.common.settings import GatewaySettings
from baton.services.common.shared_weights.setup import LOAD_SECONDS
from baton.services.launcher.control import Answer, Caller, Counts, accept
from baton.services.launcher.plan import WorkerPlan, check_minimums, deal_cards
from baton.services.launcher.supervisor import Child, Supervisor

JOIN_SECONDS = 2.0  # from a worker's first heartbeat until every gateway routes to it
MOST_RANKS_A_CORE = 4

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Room:
    """What the host has for workers, and what a new one of each role is like."""

    templates: Mapping[WorkerRole, WorkerPlan]
    cards: int
    cores: int
    gateway: GatewaySettings | None = None  # whose minimums hold, unless others' workers may join

    def place(
        self, kept: Sequence[WorkerPlan], roles: Sequence[WorkerRole], held: Sequence[int] = ()
    ) -> list[WorkerPlan]:
        """New workers, on cards that are neither those of `kept` nor `held`. Raises SetupError.

        A card's memory was divided when its workers started, so a new one cannot share it.
        """
        new = [self.templates[role] for role in roles]
        ranks = sum(each.ranks for each in (*kept, *new))
        taken = {*held, *(card for each in kept for card in each.engine.cards)}
        new = deal_cards(new, self.cards, reserved=taken)
        on_cpu = sum(each.ranks for each in (*kept, *new) if not each.engine.cards)
        if new and on_cpu > (most := MOST_RANKS_A_CORE * self.cores):
            raise SetupError(f"this host's {self.cores} cores take at most {most} CPU ranks")
        for worker in new:
            if shared := taken.intersection(worker.engine.cards):
                raise SetupError(
                    f"a new {worker.role} worker needs cuda:{min(shared)}, which is in use"
                )
            taken.update(worker.engine.cards)
        return [
            each.with_engine(
                threads=each.engine.threads or max(self.cores // ranks, 1) * each.ranks
            )
            for each in new
        ]


@dataclass
class _Order:
    """One `baton scale` that is under way. Its steps are done in the order of these fields."""

    caller: Caller
    first_drains: list[Child]  # to free the cards that the new workers need
    new: list[WorkerPlan]
    last_drains: list[Child]
    loading: dict[Child, float] = field(default_factory=dict)  # with the time of its start
    joined_at: float = 0
    error: str = ""


class Scaler:
    """Carries out what `baton scale` asks. Call `poll` often, from the thread that supervises."""

    def __init__(
        self,
        listener: socket.socket | None,
        supervisor: Supervisor,
        room: Room,
        workers: dict[Child, WorkerPlan],
        start: Callable[[str, WorkerPlan], Child],
    ) -> None:
        """`workers` are those that run, oldest first, and are kept up to date."""
        self._listener, self._supervisor, self._room = listener, supervisor, room
        self._workers, self._start = workers, start
        self._numbers = Counter(plan.role for plan in workers.values())
        # Shared weights stay on their card, whichever workers leave.
        self._held = [card for c, plan in workers.items() if c.needs for card in plan.engine.cards]
        self._order: _Order | None = None

    def poll(self) -> None:
        for child in [each for each in self._workers if not self._supervisor.keeps(each)]:
            del self._workers[child]
        if self._order and self._advance(self._order):
            self._order.caller.answer(Answer(self._counts(), self._order.error))
            self._order = None
        if self._listener and (caller := accept(self._listener)):
            try:
                if not caller.wanted:
                    caller.answer(Answer(self._counts()))
                elif self._order:
                    raise SetupError("an earlier `baton scale` has not finished")
                else:
                    self._order = self._plan(caller)
            except SetupError as error:
                caller.answer(Answer(self._counts(), str(error)))

    def _counts(self) -> Counts:
        return dict(Counter(plan.role for plan in self._workers.values()))

    def _plan(self, caller: Caller) -> _Order:
        """Refuses what cannot be done in full, before anything has changed."""
        surplus: list[Child] = []
        missing: list[WorkerRole] = []
        for role, count in caller.wanted.items():
            if not 0 <= count <= 1024:
                raise SetupError(f"--{role} must be from 0 to 1024, not {count}")
            have = [child for child, plan in self._workers.items() if plan.role == role]
            # Those that are down go first, and then the newest.
            surplus += sorted(have, key=lambda child: not child.runs)[count:]
            missing += [role] * (count - len(have))
        kept = [plan for child, plan in self._workers.items() if child not in surplus]
        new = self._room.place(kept, missing, self._held)
        if all(each.role == "encode" for each in (*kept, *new)):
            raise SetupError("a cluster needs a worker")
        if self._room.gateway:
            check_minimums([*kept, *new], self._room.gateway)
        try:
            beside = self._room.place(list(self._workers.values()), missing, self._held)
        except SetupError:
            if all(each.role == "encode" for each in kept):
                raise SetupError(
                    "no worker would serve while the new ones load: scale in two steps"
                ) from None
            return _Order(caller, surplus, new, [])
        return _Order(caller, [], beside, surplus)

    def _advance(self, order: _Order) -> bool:
        """Takes an order's next steps. True once it is done, or has failed."""
        if not self._have_left(order.first_drains):
            return False
        now = time.monotonic()
        while order.new:
            plan = order.new.pop(0)
            name = f"{plan.role}-{self._numbers[plan.role]}"
            self._numbers[plan.role] += 1
            try:
                child = self._start(name, plan)
            except OSError as error:
                order.error = f"cannot start {name}: {error}"
            else:
                self._workers[child], order.loading[child] = plan, now
        for child, started in list(order.loading.items()):
            if child.has_loaded:
                del order.loading[child]
                order.joined_at = now + JOIN_SECONDS
            elif not child.runs or now - started > LOAD_SECONDS:
                # A restart would only fail in the same way.
                slow = f"{child.name} was not ready after {LOAD_SECONDS} s"
                order.error = slow if child.runs else child.describe_end()
                _log.warning("%s", order.error)
                del order.loading[child]
                order.first_drains.append(child)
                child.is_retired = True
                return False
        if order.loading or now < order.joined_at:
            return False
        # Without all of the new workers, the old ones are still needed.
        return bool(order.error) or self._have_left(order.last_drains)

    def _have_left(self, children: Sequence[Child]) -> bool:
        """Drains these workers. True once they have all exited."""
        for child in children:
            child.is_retired = True
        return not any(child in self._workers for child in children)
