"""The holding side of a transfer: blocks are held until they have been sent.

Each cache group travels as a transfer of its own, whose id is the job's plus the group's index.
"""

from collections import Counter
from typing import TYPE_CHECKING

from baton.engine.cache.block_table import BlockTable
from baton.kv_transfer.plan import plan_shares
from baton.proto.control import KvRoute
from baton.proto.kv import Destination
from baton.proto.ranks import Send, Sent

if TYPE_CHECKING:
    from baton.services.worker.worker import Worker

_ROUTES_KEPT = 16


class Push:
    def __init__(self, worker: "Worker", job: int, destination: Destination, end: int) -> None:
        """Of the tokens before `end`. Raises ValueError if their KV would be of no use there."""
        if (destination.fingerprint, destination.layout) != (worker.fingerprint, worker.layout):
            raise ValueError("the two workers differ in weights or in the layout of their KV")
        cache = worker.cache
        if job % len(cache.groups):
            raise ValueError(f"a transfer's id must be a multiple of {len(cache.groups)}")
        plan_shares(worker.ranks.endpoints, destination.ranks)
        self._worker, self._job, self._destination = worker, job, destination
        self._sent = cache.transfer_starts(destination.start, end)
        # Both by id and end.
        self._unfinished: dict[tuple[int, int], Send] = {}
        self._answers: Counter[tuple[int, int]] = Counter()

    @property
    def sending(self) -> bool:
        return bool(self._unfinished)

    def send(self, table: BlockTable, end: int) -> None:
        """Sends what is new before token `end`, as the steps launched so far write it."""
        worker, ranks = self._worker, self._worker.ranks.endpoints
        for index, (group, start) in enumerate(zip(worker.cache.groups, self._sent, strict=True)):
            if end > start:
                group.pool.hold(blocks := group.blocks_between(table, start, end))
                send = Send(self._job + index, start, end, blocks, self._destination, ranks, index)
                self._unfinished[send.job, end], self._sent[index] = send, end
                worker.tell_ranks(send)

    def note_sent(self, sent: Sent) -> None:
        if sent.size:
            route = KvRoute(sent.way, sent.error, sent.seconds and sent.size / sent.seconds)
            address = self._destination.ranks[0].address
            others = [each for each in self._worker.kv_routes.items() if each[0] != address]
            # A new dict, because the network's thread may be reading the old one.
            self._worker.kv_routes = dict([*others[1 - _ROUTES_KEPT :], (address, route)])
        self._answers[key := (sent.job, sent.end)] += 1
        if self._answers[key] == self._worker.size:
            send = self._unfinished.pop(key)
            self._worker.cache.groups[send.group].pool.release(send.blocks)
            if sent.seconds and not sent.error:
                seconds = sent.seconds * len(self._sent)  # for all groups
                self._worker.transfer_rate.add(send.end - send.start, seconds)
