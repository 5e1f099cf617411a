"""The sending side of a transfer. It holds blocks until every rank has sent its part of them."""

from collections import Counter

from baton.engine.cache.block_table import BlockTable
from baton.engine.scheduling.rate import Rate
from baton.kv_transfer.plan import plan_transfer
from baton.proto.control import KvRoute
from baton.proto.kv import Destination
from baton.proto.ranks import Send, Sent
from baton.services.worker.transfer.local import LocalKv

_ROUTES_KEPT = 16


class PushStats:
    """How this worker's recent sends went, for its status."""

    def __init__(self) -> None:
        self.token_rate = Rate()
        self.routes: dict[str, KvRoute] = {}  # by the address of the receiver's first rank

    def record_route(self, address: str, route: KvRoute) -> None:
        others = [each for each in self.routes.items() if each[0] != address]
        # A new dict, because the network thread may be reading the old one.
        self.routes = dict([*others[1 - _ROUTES_KEPT :], (address, route)])


class Push:
    """Sends one job's KV, up to token `end`, to another worker.

    The constructor raises ValueError if that worker could not use the KV.
    """

    def __init__(
        self, local: LocalKv, stats: PushStats, job: int, destination: Destination, end: int
    ) -> None:
        if (destination.fingerprint, destination.layout) != (local.fingerprint, local.layout):
            raise ValueError("the two workers differ in weights or in the layout of their KV")
        if local.job_of(job) != job:
            raise ValueError(f"a transfer's id must be a multiple of {len(local.cache.groups)}")
        plan_transfer(local.endpoints, destination.ranks)
        self._local, self._stats, self._job, self._destination = local, stats, job, destination
        self._next_tokens = local.cache.transfers.starts(destination.start, end)  # by cache group
        # Both are keyed by a send's transfer id and end token.
        self._unfinished: dict[tuple[int, int], Send] = {}
        self._ranks_done: Counter[tuple[int, int]] = Counter()

    @property
    def sending(self) -> bool:
        return bool(self._unfinished)

    def send(self, table: BlockTable, end: int) -> None:
        """Sends the tokens before `end` that have not been sent, once their steps have run."""
        local, ranks = self._local, self._local.endpoints
        for group, start in zip(local.cache.groups, self._next_tokens, strict=True):
            if end > start:
                index = group.index
                group.pool.hold(blocks := group.blocks_between(table, start, end))
                send = Send(self._job + index, start, end, blocks, self._destination, ranks, index)
                self._unfinished[send.job, end], self._next_tokens[index] = send, end
                local.execute(send)

    def on_sent(self, sent: Sent) -> None:
        """Takes one rank's report. The last one for a send releases its blocks."""
        groups = self._local.cache.groups
        if sent.size:
            route = KvRoute(sent.way, sent.error, sent.seconds and sent.size / sent.seconds)
            self._stats.record_route(self._destination.ranks[0].address, route)
        self._ranks_done[key := (sent.job, sent.end)] += 1
        if self._ranks_done[key] == len(self._local.endpoints):
            send = self._unfinished.pop(key)
            groups[send.group].pool.release(send.blocks)
            if sent.seconds and not sent.error:
                seconds = sent.seconds * len(groups)  # as if every group took as long
                self._stats.token_rate.add(send.end - send.start, seconds)
