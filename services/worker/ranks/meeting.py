"""The start of a worker's processes: each reports to rank 0, which checks that they agree."""

import threading
import time
from collections.abc import Callable

from baton.proto.errors import SetupError
from baton.proto.world import Hello, Member
from baton.services.worker.ranks.placement import Placement

_HELLO_SECONDS = 1.0


def difference(one: Hello, other: Hello) -> str | None:
    """Names two hosts and all facts in which they differ. None if they agree."""
    found = [
        f"{name} is {other.facts.get(name, 'unknown')} there, but {one.facts.get(name, 'unknown')}"
        " on host 0"
        for name in one.facts | other.facts
        if one.facts.get(name) != other.facts.get(name)
    ]
    problem = f"{other.member.host} differs from {one.member.host}: {'; '.join(found)}"
    return problem if found else None


class Meeting:
    """Who has arrived. Rank 0 learns that by `admit`, and the other ranks from it, by `note`."""

    def __init__(self, placement: Placement, own: Hello) -> None:
        self.members = {own.member.rank: own.member}
        self.complete = threading.Event()
        self._placement, self._own = placement, own

    def admit(self, hello: Hello) -> None:
        """Raises SetupError if the newcomer does not fit in."""
        member = hello.member
        if problem := difference(self._own, hello):
            raise SetupError(problem)
        if (known := self.members.get(member.rank, member)) != member:
            raise SetupError(f"{known.host} and {member.host} have the same --node-rank")
        self.note([member])

    def note(self, members: list[Member]) -> None:
        self.members = self.members | {member.rank: member for member in members}
        if len(self.members) == self._placement.size:
            self.complete.set()

    def wait(self, say_hello: Callable[[], None]) -> None:
        """Returns when all have arrived, or else raises SetupError."""
        placement = self._placement
        deadline = time.monotonic() + placement.arrival_seconds
        while time.monotonic() < deadline:
            say_hello()
            if self.complete.wait(_HELLO_SECONDS):
                return
        absent = set(range(placement.size)) - set(self.members) if 0 in self.members else {0}
        hosts = sorted({rank // placement.per_host for rank in absent})
        raise SetupError(
            f"{' and '.join(f'host {host}' for host in hosts)} did not arrive at "
            f"{placement.master}, port {placement.master_port}, in {placement.arrival_seconds:g} "
            "s: check --node-rank, --master-addr, the secret and the firewall on each host, or "
            "raise --distributed-timeout-seconds"
        )
