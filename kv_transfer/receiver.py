"""A rank's receiving thread. It accepts KV only into blocks that an `Expect` has named."""

import logging
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import zmq

from baton.kernels.state.cache import slots_of
from baton.kv_transfer.cipher import Cipher, KeyExchange
from baton.kv_transfer.connectors.base import MAX_PIECE_BYTES, Connector, Options
from baton.kv_transfer.plan import Region
from baton.kv_transfer.pool import Pool, within
from baton.proto.codec import Decoder, encode
from baton.proto.frames import has_more_frames, send_frames
from baton.proto.kv import (
    Ask,
    Chunk,
    Done,
    Grant,
    Hello,
    KeyShare,
    Offers,
    Stored,
    ToReceiver,
    ToSender,
)
from baton.proto.ranks import Arrived, Dropped, Event, Expect, Forget, Released
from baton.proto.secret import is_signed

_PROBE_SECONDS = 0.25
# A dead sender's sockets close a moment before its last GPU writes are sure to have ended, so its
# grant stays open for this many probes more. Probes are counted, not seconds, because writes can
# wait in this process's sockets while it is paused.
_PROBES_AFTER_EXIT = 4

_log = logging.getLogger(__name__)
_decoder: Decoder[ToReceiver] = Decoder(ToReceiver)
_share_decoder: Decoder[KeyShare] = Decoder(KeyShare)


@dataclass
class _Transfer:
    expect: Expect
    # For each tensor of the cache group: [layers, heads] of the token up to which KV has arrived.
    arrived: dict[int, np.ndarray]
    block_size: int

    @property
    def end(self) -> int:
        """The token before which all KV has arrived. A stage with no such layer lacks nothing."""
        ends = (int(each.min()) for each in self.arrived.values() if each.size)
        return min(ends, default=self.expect.end)


@dataclass
class _OpenGrant:
    """The blocks that one sender may write now. A sender has at most one grant."""

    ask: Ask
    blocks: list[int]
    missed_probes: int = 0


class Receiver:
    """Speaks the receiver's side of `proto.kv`, and reports progress to `notify`."""

    def __init__(
        self,
        data_socket: zmq.Socket[bytes],
        pool: Pool,
        connectors: list[Connector],
        options: Options,
        rank: int,
        notify: Callable[[Event], None],
    ) -> None:
        self._socket, self._pool, self._rank, self._notify = data_socket, pool, rank, notify
        self._options = options
        self._connectors = {connector.name: connector for connector in connectors}
        self._transfers: dict[int, _Transfer] = {}
        self._grants: dict[bytes, _OpenGrant] = {}  # by sender
        self._secret = options.encryption_secret_for(options.address)
        self._ciphers: dict[bytes, Cipher] = {}  # by sender
        self._decrypted = pool.host_buffer(MAX_PIECE_BYTES).numpy().data if self._secret else None
        self._commands: deque[Expect | Forget] = deque()
        self._wake_reader, self._wake_writer = socket.socketpair()

    def execute(self, command: Expect | Forget) -> None:
        """Queues a command for the receiving thread. Any thread may call it."""
        self._commands.append(command)
        self._wake_writer.send(b".")

    @torch.inference_mode()
    def run(self) -> None:
        self._pool.enter_thread()
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._wake_reader.fileno(), zmq.POLLIN)
        next_probe = 0.0
        while True:
            ready = dict(poller.poll(int(1000 * _PROBE_SECONDS) if self._grants else None))
            if self._wake_reader.fileno() in ready:
                self._wake_reader.recv(4096)
            while self._commands:
                self._apply(self._commands.popleft())
            if self._socket in ready:
                self._receive()
            if time.monotonic() >= next_probe:
                self._probe_senders()
                next_probe = time.monotonic() + _PROBE_SECONDS

    def _apply(self, command: Expect | Forget) -> None:
        if isinstance(command, Expect):
            layout = self._pool.cache.layout
            arrived = {
                index: np.full((len(shard.layers), len(shard.heads)), command.start)
                for index, shard in enumerate(layout.shards)
                if shard.layout.group == command.group
            }
            transfer = _Transfer(command, arrived, layout.slots_per_block(command.group))
            self._transfers[command.job] = transfer
            self._forget_if_complete(command.job)
            self._notify(Arrived(command.job, self._rank, transfer.end))
        else:
            self._transfers.pop(command.job, None)
            self._report_unsafe(command.job)

    def _receive(self) -> None:
        sender, header, payload = self._socket.recv(), self._socket.recv(), []
        while has_more_frames(self._socket):
            payload.append(self._socket.recv(copy=False).buffer)
        try:
            options = self._options
            if not (sender in self._grants or is_signed(sender, options.secret, options.address)):
                raise ValueError("its sender does not know the cluster secret")
            if cipher := self._ciphers.get(sender):
                header, payload = cipher.decrypt(header, payload, self._decrypted)
            elif self._secret is not None:
                self._agree_on_keys(sender, _share_decoder.decode(header), self._secret)
                return
            match message := _decoder.decode(header):
                case Hello():
                    self._reply(sender, self._offers())
                case Ask():
                    self._end_grant(sender)
                    self._reply(sender, Grant(self._grant(sender, message)))
                case Chunk():
                    if (grant := self._grants.get(sender)) is None:
                        raise ValueError("nothing was granted to its sender")
                    try:
                        stored = self._store(grant, message, payload)
                    finally:  # a grant that outlived a refused chunk would stay in quarantine
                        if message.last:
                            self._end_grant(sender)
                    if payload or message.wants_verdict:
                        self._reply(sender, stored)
                    self._forget_if_complete(grant.ask.job)
                case Done():
                    self._end_grant(sender)
        except ValueError as error:
            _log.debug("dropped a frame on the data socket: %s", error)
            self._notify(Dropped())

    def _agree_on_keys(self, sender: bytes, share: KeyShare, secret: str) -> None:
        """Answers a new sender's share, and drops the keys of senders that have disconnected."""
        exchange = KeyExchange(secret)
        cipher = exchange.finish(share, is_sender=False)
        self._ciphers = {
            other: each
            for other, each in self._ciphers.items()
            if other in self._grants or self._send(other, b"")
        }
        self._ciphers[sender] = cipher
        self._send(sender, encode(exchange.share))

    def _offers(self) -> Offers:
        own = self._pool.cache.layout
        offers = {name: each.offer() for name, each in self._connectors.items()}
        return Offers(offers, self._pool.parts, own.num_slabs, own.block_size, own.blocks_per_slab)

    def _grant(self, sender: bytes, ask: Ask) -> list[int] | None:
        transfer = self._transfers.get(ask.job)
        if transfer is None or ask.connector not in self._connectors:
            return None
        # What has arrived is not quarantined, so it must never be granted again.
        if not transfer.end <= ask.start < ask.end <= transfer.expect.end:
            return None
        size = transfer.block_size
        first, reserved = transfer.expect.start // size, transfer.expect.blocks
        blocks = reserved[ask.start // size - first : (ask.end - 1) // size + 1 - first]
        self._grants[sender] = _OpenGrant(ask, blocks)
        return blocks

    def _store(self, grant: _OpenGrant, chunk: Chunk, payload: list[memoryview]) -> Stored:
        """Records a chunk, and stores its payload, unless the transfer was abandoned."""
        if (transfer := self._transfers.get(grant.ask.job)) is None:
            return Stored(wanted=False)
        tokens, block_size = range(chunk.start, chunk.end), transfer.block_size
        if chunk.tensor not in transfer.arrived:
            raise ValueError("it names a tensor that is not expected here")
        region = Region.of(chunk.tensor, chunk.part)
        held = self._pool.cache.shards[chunk.tensor]
        arrived = transfer.arrived[chunk.tensor][within(held, region)]
        if not grant.ask.start <= chunk.start < chunk.end <= grant.ask.end:
            raise ValueError("its tokens were not granted")
        if (arrived != chunk.start).any():
            raise ValueError("it is out of order")
        if len(payload) != (not grant.ask.one_sided):
            raise ValueError("it has the wrong number of frames")

        size = self._pool.packed_bytes(region, len(tokens))
        intact = None
        if payload or chunk.checksum is not None:
            skipped = chunk.start // block_size - grant.ask.start // block_size
            blocks = grant.blocks[skipped : skipped + len(tokens) // block_size + 2]
            slots = slots_of(blocks, block_size, tokens)
        if payload:
            packed = self._connectors[grant.ask.connector].read(payload[0], size)
            self._pool.unpack(region, slots, packed)
        if chunk.checksum is not None:
            intact = self._pool.checksum(region, slots) == chunk.checksum
        if intact is not False:
            arrived.fill(chunk.end)
        self._notify(Arrived(grant.ask.job, self._rank, transfer.end, size, intact))
        return Stored(wanted=True, intact=intact)

    def _forget_if_complete(self, job: int) -> None:
        """Drops a complete transfer, which saves the first rank a `Forget`."""
        if (transfer := self._transfers.get(job)) and transfer.end >= transfer.expect.end:
            del self._transfers[job]

    def _end_grant(self, sender: bytes) -> None:
        grant = self._grants.pop(sender, None)
        if grant and grant.ask.one_sided and grant.ask.job not in self._transfers:
            self._report_unsafe(grant.ask.job)

    def _report_unsafe(self, job: int) -> None:
        """Reports the blocks of an abandoned transfer that a sender may still write."""
        grants = [each for each in self._grants.values() if each.ask.job == job]
        blocks = {block for each in grants if each.ask.one_sided for block in each.blocks}
        self._notify(Released(job, self._rank, sorted(blocks)))

    def _probe_senders(self) -> None:
        """Ends the grants of abandoned transfers whose senders have disconnected.

        A sender closes its connection only after it has stopped writing, or by exiting.
        """
        for sender, grant in list(self._grants.items()):
            if grant.ask.job not in self._transfers and not self._send(sender, b""):
                grant.missed_probes += 1
                if grant.missed_probes > _PROBES_AFTER_EXIT:
                    self._end_grant(sender)

    def _reply(self, sender: bytes, message: ToSender) -> None:
        header, cipher = encode(message), self._ciphers.get(sender)
        self._send(sender, cipher.encrypt(header)[0] if cipher else header)

    def _send(self, sender: bytes, frame: bytes | memoryview) -> bool:
        """Sends a frame. Returns False if the sender has disconnected."""
        try:
            send_frames(self._socket, sender, frame)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True
