"""The holding side of a transfer: blocks are held until they have been sent."""

from collections import Counter
from typing import TYPE_CHECKING

from baton.kv_transfer.plan import plan_shares
from baton.proto.control import KvRoute
from baton.proto.kv import Destination
from baton.proto.ranks import Send, Sent

if TYPE_CHECKING:
    from baton.services.worker.worker import Worker

_ROUTES_KEPT = 16


class Push:
    def __init__(self, worker: "Worker", job: int, destination: Destination) -> None:
        """Raises ValueError if the KV would be of no use there."""
        if (destination.fingerprint, destination.layout) != (worker.fingerprint, worker.layout):
            raise ValueError("the two workers differ in weights or in the layout of their KV")
        plan_shares(worker.ranks.endpoints, destination.ranks)
        self._worker, self._job, self._destination = worker, job, destination
        self._sent = destination.start
        self._unfinished: dict[int, Send] = {}  # by their ends
        self._answers: Counter[int] = Counter()

    @property
    def sending(self) -> bool:
        return bool(self._unfinished)

    def send(self, blocks: list[int], end: int) -> None:
        """Sends what is new before token `end`, when the steps launched so far have ended."""
        worker, pool, start = self._worker, self._worker.engine.pool, self._sent
        if end > start:
            blocks = blocks[start // pool.block_size : pool.blocks_for(end)]
            pool.hold(blocks)
            send = Send(self._job, start, end, blocks, self._destination, worker.ranks.endpoints)
            self._unfinished[end], self._sent = send, end
            worker.tell_ranks(send)

    def note_sent(self, sent: Sent) -> None:
        if sent.size:
            route = KvRoute(sent.way, sent.error, sent.seconds and sent.size / sent.seconds)
            address = self._destination.ranks[0].address
            others = [each for each in self._worker.kv_routes.items() if each[0] != address]
            # A new dict, because the network's thread may be reading the old one.
            self._worker.kv_routes = dict([*others[1 - _ROUTES_KEPT :], (address, route)])
        self._answers[sent.end] += 1
        if self._answers[sent.end] == self._worker.size:
            send = self._unfinished.pop(sent.end)
            self._worker.engine.pool.release(send.blocks)
            if sent.seconds and not sent.error:
                self._worker.transfer_rate.add(send.end - send.start, sent.seconds)
