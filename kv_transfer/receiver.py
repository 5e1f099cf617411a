"""The thread that takes KV into one rank's pool, and only where it was told to expect some."""

import logging
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import zmq

from baton.kernels.cache import slots_of
from baton.kv_transfer.connector import Connector, Pool
from baton.proto.codec import Decoder, encode
from baton.proto.kv import Ask, Chunk, Done, Grant, Hello, Offers, ToReceiver
from baton.proto.ranks import Arrived, Dropped, Event, Expect, Forget, Released

_PROBE_SECONDS = 0.25
# A process's sockets close a moment before its last device work is certain to have stopped.
_EXIT_GRACE_SECONDS = 1.0

_log = logging.getLogger(__name__)
_decoder: Decoder[ToReceiver] = Decoder(ToReceiver)


@dataclass
class _Transfer:
    expect: Expect
    arrived: list[np.ndarray]  # for each group and each head held here: the end of what is in


@dataclass
class _Lease:
    """What one sender may write. It has one at a time."""

    ask: Ask
    connector: Connector
    blocks: list[int]
    gone_since: float | None = None


class Receiver:
    def __init__(
        self,
        data_socket: zmq.Socket[bytes],
        pool: Pool,
        connectors: list[Connector],
        rank: int,
        notify: Callable[[Event], None],
    ) -> None:
        self._socket, self._pool, self._rank, self._notify = data_socket, pool, rank, notify
        self._connectors = {connector.name: connector for connector in connectors}
        self._transfers: dict[int, _Transfer] = {}
        self._leases: dict[bytes, _Lease] = {}  # by sender
        self._commands: deque[Expect | Forget] = deque()
        self._bell, self._ringer = socket.socketpair()

    def tell(self, command: Expect | Forget) -> None:
        """From any thread."""
        self._commands.append(command)
        self._ringer.send(b".")

    @torch.inference_mode()
    def run(self) -> None:
        self._pool.enter_thread()
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._bell.fileno(), zmq.POLLIN)
        next_probe = 0.0
        while True:
            ready = dict(poller.poll(int(1000 * _PROBE_SECONDS) if self._leases else None))
            if self._bell.fileno() in ready:
                self._bell.recv(4096)
            while self._commands:
                self._obey(self._commands.popleft())
            if self._socket in ready:
                self._receive()
            if time.monotonic() >= next_probe:
                self._probe_senders()
                next_probe = time.monotonic() + _PROBE_SECONDS

    def _obey(self, command: Expect | Forget) -> None:
        if isinstance(command, Expect):
            groups = self._pool.cache.groups
            arrived = [np.full(len(group.heads), command.start) for group in groups]
            self._transfers[command.job] = _Transfer(command, arrived)
            self._notify(Arrived(command.job, self._rank, command.start))
        else:
            del self._transfers[command.job]
            self._report_unsafe(command.job)

    def _receive(self) -> None:
        sender, header, *payload = self._socket.recv_multipart(copy=False)
        try:
            match message := _decoder.decode(header.bytes):
                case Hello():
                    offers = {name: each.offer() for name, each in self._connectors.items()}
                    self._reply(sender.bytes, encode(Offers(offers)))
                case Ask():
                    self._end_lease(sender.bytes)
                    self._reply(sender.bytes, encode(self._grant(sender.bytes, message)))
                case Chunk():
                    self._store(sender.bytes, message, [frame.buffer for frame in payload])
                case Done():
                    self._end_lease(sender.bytes)
        except ValueError as error:
            _log.debug("dropped a frame on the data socket: %s", error)
            self._notify(Dropped())

    def _grant(self, sender: bytes, ask: Ask) -> Grant:
        size, transfer = self._pool.cache.block_size, self._transfers.get(ask.job)
        if transfer is None or ask.connector not in self._connectors:
            return Grant(None, size)
        expect = transfer.expect
        if not expect.start <= ask.start < ask.end <= expect.end:
            return Grant(None, size)
        first = expect.start // size
        blocks = expect.blocks[ask.start // size - first : (ask.end - 1) // size + 1 - first]
        self._leases[sender] = _Lease(ask, self._connectors[ask.connector], blocks)
        return Grant(blocks, size)

    def _store(self, sender: bytes, chunk: Chunk, payload: list[memoryview]) -> None:
        if (lease := self._leases.get(sender)) is None:
            raise ValueError("nothing was granted to its sender")
        if (transfer := self._transfers.get(lease.ask.job)) is None:
            return  # given up since the grant
        cache, heads, tokens = self._pool.cache, range(*chunk.heads), range(chunk.start, chunk.end)
        own = cache.groups[chunk.group].heads if chunk.group < len(cache.groups) else range(0)
        if not (heads and own.start <= heads.start and heads.stop <= own.stop):
            raise ValueError("it names heads that are not held here")
        arrived = transfer.arrived[chunk.group][heads.start - own.start : heads.stop - own.start]
        if not lease.ask.start <= chunk.start < chunk.end <= lease.ask.end:
            raise ValueError("its tokens were not granted")
        if (arrived != chunk.start).any():
            raise ValueError("it is out of order")
        if len(payload) != (not lease.connector.one_sided):
            raise ValueError("it has the wrong number of frames")

        if payload:
            skipped = chunk.start // cache.block_size - lease.ask.start // cache.block_size
            slots = slots_of(lease.blocks[skipped:], cache.block_size, tokens)
            lease.connector.read(payload[0], chunk.group, heads, slots)
        arrived[:] = chunk.end
        end = min(int(each.min()) for each in transfer.arrived)
        size = cache.groups[chunk.group].head_bytes * len(heads) * len(tokens)
        self._notify(Arrived(lease.ask.job, self._rank, end, size))

    def _end_lease(self, sender: bytes) -> None:
        lease = self._leases.pop(sender, None)
        if lease and lease.connector.one_sided and lease.ask.job not in self._transfers:
            self._report_unsafe(lease.ask.job)

    def _report_unsafe(self, job: int) -> None:
        leases = [each for each in self._leases.values() if each.ask.job == job]
        blocks = {block for each in leases if each.connector.one_sided for block in each.blocks}
        self._notify(Released(job, self._rank, sorted(blocks)))

    def _probe_senders(self) -> None:
        """A sender closes its connection only when it has stopped writing, or by exiting."""
        for sender, lease in list(self._leases.items()):
            if lease.ask.job in self._transfers:
                continue
            if lease.gone_since is None:
                if not self._reply(sender, b""):
                    lease.gone_since = time.monotonic()
            elif time.monotonic() - lease.gone_since > _EXIT_GRACE_SECONDS:
                self._end_lease(sender)

    def _reply(self, sender: bytes, frame: bytes) -> bool:
        """Whether the sender is still connected."""
        try:
            self._socket.send_multipart([sender, frame], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True
