"""A sending rank's connection to one receiving rank."""

import logging
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeVar

import zmq
from msgspec.structs import replace
from zmq.utils.monitor import recv_monitor_message

from baton.kernels.state.cache import slots_of
from baton.kernels.state.pool_layout import PoolLayout, StateShard
from baton.kernels.state.progress import Milestone
from baton.kv_transfer.cipher import Cipher, Frame, KeyExchange
from baton.kv_transfer.connectors.base import (
    MAX_PIECE_BYTES,
    PIECES_IN_FLIGHT,
    Connector,
    Options,
    Piece,
    UnavailableError,
    Writer,
)
from baton.kv_transfer.plan import Assignment, Region, split_at
from baton.kv_transfer.pool import Pool, Slots
from baton.proto.codec import Decoder, encode
from baton.proto.frames import send_frames
from baton.proto.kv import (
    Ask,
    Chunk,
    Done,
    Endpoint,
    Grant,
    Hello,
    KeyShare,
    Offers,
    Part,
    Stored,
    ToReceiver,
    ToSender,
)
from baton.proto.ranks import Send
from baton.proto.secret import FAILED_HANDSHAKES, MISMATCH, secure_client, signed_name

_MAX_REPLY_BYTES = 16 * 2**20
_KEEPALIVE_SECONDS = 60  # or an idle channel to a host that has vanished would never end
_SETTLE_SECONDS = 0.05

_log = logging.getLogger(__name__)
_decoder: Decoder[ToSender | KeyShare] = Decoder(ToSender | KeyShare)
_Reply = TypeVar("_Reply", KeyShare, Offers, Grant, Stored)
_Parts = list[tuple[Piece, Chunk]]

# Connectors by name, the best first. A string in place of one says why this rank cannot use it.
Candidates = Mapping[str, Connector | str]


@dataclass(frozen=True)
class SendTask:
    """This rank's part of one `Send` for one receiver."""

    send: Send
    assignments: list[Assignment]
    milestones: list[Milestone]

    def layer_batches(self) -> Iterator[tuple[Milestone, list[Assignment], bool]]:
        """Yields a milestone of the step, the layers ready by then, and True if none are left."""
        left = self.assignments
        for milestone, following in zip_longest(self.milestones, self.milestones[1:]):
            if following is None or not following.reached:  # else merge the two batches
                assignments, left = split_at(left, milestone.layers)
                if assignments:
                    yield milestone, assignments, not left


class Channel:
    """Speaks the sender's side of `proto.kv`. One thread uses it.

    After any method has raised, the channel can only be closed.
    """

    def __init__(self, context: zmq.SyncContext, pool: Pool, options: Options) -> None:
        self._pool, self._options = pool, options
        self._writer: Writer | None = None
        self._cipher: Cipher | None = None
        self._socket = context.socket(zmq.DEALER)
        self._socket.linger, self._socket.ipv6 = 0, True
        self._socket.maxmsgsize = _MAX_REPLY_BYTES
        self._socket.tcp_keepalive, self._socket.tcp_keepalive_idle = 1, _KEEPALIVE_SECONDS
        # Never reconnect: a later process at that address has another pool.
        self._socket.reconnect_ivl = -1
        ends = zmq.Event.CLOSED | zmq.Event.DISCONNECTED | FAILED_HANDSHAKES
        self._ends = self._socket.get_monitor_socket(ends, f"inproc://{uuid.uuid4()}")

    @property
    def connected(self) -> bool:
        return not self._ends.poll(0)

    def open(self, receiver: Endpoint, candidates: Candidates) -> str:
        """Connects with the first candidate that reaches the receiver, and returns its name."""
        self._socket.routing_id = signed_name(self._options.secret, receiver.address)
        secret = self._options.encryption_secret_for(receiver.address)
        secure_client(self._socket, secret, "password")
        self._socket.connect(receiver.address)
        try:
            if secret is not None:
                exchange = KeyExchange(secret)
                self._send(exchange.share)
                self._cipher = exchange.finish(self._await(KeyShare), is_sender=True)
            self._send(Hello())
            offers, reasons = self._await(Offers), []
        except TimeoutError as error:
            raise TimeoutError(f"{error} (it is frozen or cut off, or {MISMATCH})") from None
        if offers.parts != receiver.parts:
            raise ValueError("it holds other layers or heads than it was said to")
        own = self._pool.cache.layout
        if len(offers.blocks_per_slab) != len(own.blocks_per_slab):
            raise ValueError("it has other cache groups")
        shards = tuple(
            StateShard(shard.layout, range(*part.heads), range(*part.layers))
            for shard, part in zip(own.shards, offers.parts, strict=True)
        )
        self._peer = PoolLayout(shards, offers.block_size, offers.num_slabs, offers.blocks_per_slab)
        for name, connector in candidates.items():
            try:
                if isinstance(connector, str):
                    raise UnavailableError(connector)
                if name not in offers.connectors:
                    raise UnavailableError("the receiver does not offer it")
                self._writer = connector.connect(offers.connectors[name], self._peer)
            except UnavailableError as error:
                reasons.append(f"; not {name}: {error}")
                continue
            encrypted = "encrypted " if self._cipher and not self._writer.one_sided else ""
            self._name, way = name, f"{name} ({encrypted}{self._writer.description})"
            _log.info("KV goes to %s over %s%s", receiver.address, way, "".join(reasons))
            return way
        raise UnavailableError("no connector reaches it" + "".join(reasons))

    def send(self, task: SendTask) -> float | None:
        """Sends a task's KV, and returns the seconds spent, not counting waits for the step.

        Returns None if the receiver no longer wants it.
        """
        assert self._writer is not None
        send, writer = task.send, self._writer
        # The step is still running, which hides this round trip.
        self._send(Ask(send.job, send.start, send.end, self._name, writer.one_sided))
        tokens, seconds = range(send.start, send.end), 0.0
        source = slots_of(send.blocks, self._pool.cache.layout.slots_per_block(send.group), tokens)
        if (blocks := self._await(Grant).blocks) is None:
            return None
        if max(blocks, default=0) >= self._peer.num_blocks(send.group):
            raise ValueError("it granted a block outside its pool")
        target = slots_of(blocks, self._peer.slots_per_block(send.group), tokens)
        for written, assignments, is_last in task.layer_batches():
            size = MAX_PIECE_BYTES if writer.on_damage else writer.piece_bytes  # quick to check
            parts = self._cut(assignments, tokens, source, target, size)
            if is_last:
                parts[-1] = parts[-1][0], replace(parts[-1][1], last=True)
            if send.destination.checksum:
                written.wait()
                parts = [(piece, self._with_checksum(piece, chunk)) for piece, chunk in parts]
            if writer.on_damage:
                written.wait()
                piece, chunk = parts[0]
                parts[0] = piece, replace(self._with_checksum(piece, chunk), wants_verdict=True)
            if (taken := self._move(writer, parts, written)) is None:
                self._send(Done())
                return None
            seconds += taken
        return seconds

    def close(self) -> None:
        """Waits until no write can land, since the receiver assumes so once the connection ends."""
        if self._writer is not None:
            while self._writer.still_writing() and self.connected:
                time.sleep(_SETTLE_SECONDS)
            self._writer.close()
        self._socket.disable_monitor()
        self._ends.close(0)
        self._socket.close()

    def _cut(
        self, assignments: list[Assignment], tokens: range, source: Slots, target: Slots, size: int
    ) -> _Parts:
        """Cuts assignments into pieces of at most `size` bytes, each with its message."""
        parts = []
        for region in (
            each for assignment in assignments for each in self._narrow(assignment.region, size)
        ):
            tensor, named = region.tensor, Part.of(region.layers, region.heads)
            count = max(size // self._pool.packed_bytes(region, 1), 1)
            for at in range(0, len(tokens), count):
                part = slice(at, at + count)
                chunk = Chunk(tensor, named, tokens[part].start, tokens[part].stop, last=False)
                parts.append((Piece(region, source[part], target[part]), chunk))
        return parts

    def _narrow(self, region: Region, size: int) -> list[Region]:
        """Halves a region until one slot of it fits `size`. A whole recurrent state may not."""
        if self._pool.packed_bytes(region, 1) <= size or len(region.layers) * len(region.heads) < 2:
            return [region]
        axis = "layers" if len(region.layers) > 1 else "heads"
        whole = getattr(region, axis)
        halves = whole[: len(whole) // 2], whole[len(whole) // 2 :]
        return [r for half in halves for r in self._narrow(region._replace(**{axis: half}), size)]

    def _with_checksum(self, piece: Piece, chunk: Chunk) -> Chunk:
        return replace(chunk, checksum=self._pool.checksum(piece.region, piece.source_slots))

    def _move(self, writer: Writer, parts: _Parts, written: Milestone) -> float | None:
        """Sends the parts once the step has written them, and returns the seconds from then.

        Returns None if the receiver no longer wants them.
        """
        started, is_early = time.monotonic(), not written.reached
        if writer.enqueues:  # now, so that the copy starts as soon as the step gets there
            if is_early:
                written.hold_stream()
            for piece, _ in parts:
                writer.write(piece)
        if is_early:
            written.wait()
            started = time.monotonic()
        if writer.enqueues:
            self._pool.finish()
            for _, chunk in parts:
                self._announce(writer, chunk)
        elif not self._stream(writer, parts):
            return None
        return time.monotonic() - started

    def _stream(self, writer: Writer, parts: _Parts) -> bool:
        """Writes the pieces in order. Returns False if the receiver stops wanting them."""
        in_flight, wanted = 0, True
        for piece, chunk in parts:
            if in_flight == PIECES_IN_FLIGHT:
                in_flight, wanted = in_flight - 1, self._await(Stored).wanted
            if not wanted:
                break
            payload = writer.write(piece)
            self._announce(writer, chunk, payload)
            in_flight += payload is not None
        answers = [self._await(Stored).wanted for _ in range(in_flight)]
        return wanted and all(answers)

    def _announce(self, writer: Writer, chunk: Chunk, payload: Frame | None = None) -> None:
        """Sends a chunk. Nothing follows one that wants a verdict until that has come."""
        self._send(chunk, payload)
        if chunk.wants_verdict and writer.on_damage:
            intact = self._await(Stored).intact
            if intact is False:
                writer.on_damage()
                raise ValueError(f"the first KV over {self._name} arrived damaged")
            if intact:  # else the receiver had given up, and compared nothing
                writer.on_damage = None

    def _send(self, message: ToReceiver | KeyShare, payload: Frame | None = None) -> None:
        header, more = encode(message), () if payload is None else (payload,)
        frames = self._cipher.encrypt(header, *more) if self._cipher else [header, *more]
        try:
            send_frames(self._socket, *frames)
        except zmq.Again:
            ended = self._ends.poll(int(1000 * _SETTLE_SECONDS))
            raise ConnectionError(self._why_ended() if ended else "it takes no data") from None

    def _why_ended(self) -> str:
        refused = recv_monitor_message(self._ends)["event"] & FAILED_HANDSHAKES
        return MISMATCH if refused else "it is not connected"

    def _await(self, kind: type[_Reply]) -> _Reply:
        deadline = time.monotonic() + self._options.timeout
        while (left := deadline - time.monotonic()) > 0:
            ready, _, _ = zmq.select([self._socket, self._ends], [], [], left)
            if self._socket in ready:
                if frame := self._socket.recv():  # an empty frame is the receiver's liveness probe
                    if self._cipher:
                        frame, _ = self._cipher.decrypt(frame)
                    if isinstance(reply := _decoder.decode(frame), kind):
                        return reply
                    raise ValueError(f"it answered with {type(reply).__name__}")
            elif ready:
                raise ConnectionError(self._why_ended())
        raise TimeoutError(f"it did not answer in {self._options.timeout:g} s")
