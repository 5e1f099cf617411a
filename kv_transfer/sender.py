"""Sends KV from one rank's pool. Each receiver has a thread, so that none delays another."""

import logging
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

import torch
import zmq

from baton.kv_transfer.channel import Candidates, Channel, SendTask
from baton.kv_transfer.connectors.base import Options
from baton.kv_transfer.plan import plan_transfer
from baton.kv_transfer.pool import Pool
from baton.proto.kv import Endpoint
from baton.proto.ranks import Event, Send, Sent

_IDLE_CHECK_SECONDS = 1.0

_log = logging.getLogger(__name__)
_Outcome = float | str  # seconds, or what went wrong
_Queue = SimpleQueue[tuple[SendTask, Callable[[_Outcome], None]]]


class Sender:
    """Divides each `Send` among the receiving ranks, and reports `Sent` when all are done."""

    def __init__(
        self,
        pool: Pool,
        candidates: Candidates,
        options: Options,
        rank: int,
        notify: Callable[[Event], None],
    ) -> None:
        self._pool, self._candidates, self._options = pool, candidates, options
        self._rank, self._notify = rank, notify
        self._context = zmq.Context()  # so that bulk data does not hold up the control sockets
        self._queues: dict[Endpoint, _Queue] = {}
        self._connector_names: dict[Endpoint, str] = {}
        self._lock = threading.RLock()

    def send(self, send: Send) -> None:
        """Queues this rank's part of `send`. Exactly one `Sent` event follows.

        Call it from the thread that launches steps.
        """
        assignments = plan_transfer(send.own_ranks, send.destination.ranks)
        tensors = self._pool.cache.layout.shards_of(send.group)
        assignments = [
            s for s in assignments if s.sender == self._rank and s.region.tensor in tensors
        ]
        receivers = {assignment.receiver for assignment in assignments}
        milestones = self._pool.cache.progress.milestones()
        size = sum(self._pool.packed_bytes(s.region, send.end - send.start) for s in assignments)
        outcomes: list[_Outcome] = []

        def done(outcome: _Outcome) -> None:
            with self._lock:
                outcomes.append(outcome)
                if len(outcomes) > len(receivers):
                    error = next((each for each in outcomes if isinstance(each, str)), None)
                    seconds = max(each for each in outcomes if not isinstance(each, str))
                    ways = {
                        self._connector_names.get(send.destination.ranks[each], "")
                        for each in receivers
                    }
                    way = ", ".join(sorted(ways - {""}))
                    self._notify(Sent(send.job, self._rank, send.end, error, seconds, size, way))

        with self._lock:
            for receiver in receivers:
                own = [each for each in assignments if each.receiver == receiver]
                task = SendTask(send, own, milestones)
                self._queue_for(send.destination.ranks[receiver]).put((task, done))
        done(0.0)  # one more outcome than receivers, so `Sent` comes even if there are none

    def _queue_for(self, receiver: Endpoint) -> _Queue:
        if receiver not in self._queues:
            queue = self._queues[receiver] = SimpleQueue()
            threading.Thread(target=self._serve, args=(receiver, queue), daemon=True).start()
        return self._queues[receiver]

    @torch.inference_mode()
    def _serve(self, receiver: Endpoint, queue: _Queue) -> None:
        self._pool.enter_thread()
        channel, unfinished, why = None, [], "it has disconnected"
        try:
            channel = Channel(self._context, self._pool, self._options)
            self._connector_names[receiver] = channel.open(receiver, self._candidates)
            while channel.connected:
                try:
                    task, done = queue.get(timeout=_IDLE_CHECK_SECONDS)
                except Empty:
                    continue
                unfinished = [done]
                seconds = channel.send(task)
                unfinished.pop()("the receiver has given up" if seconds is None else seconds)
        except Exception as error:  # whatever the failure, the blocks must be released
            why = str(error)
            _log.warning("cannot send KV to %s: %s", receiver.address, why)
        with self._lock:
            del self._queues[receiver]
            self._connector_names.pop(receiver, None)
        while not queue.empty():
            unfinished.append(queue.get()[1])
        for done in unfinished:
            done(f"cannot send KV to {receiver.address}: {why}")
        if channel is not None:
            channel.close()
