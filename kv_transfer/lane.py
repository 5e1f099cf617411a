"""One rank's connection to one receiving rank."""

import logging
import time
from dataclasses import dataclass
from typing import TypeVar

import torch
import zmq

from baton.kernels.cache import slots_of
from baton.kv_transfer.connector import Connector, Piece, Pool, UnavailableError, Writer
from baton.kv_transfer.plan import Share
from baton.proto.codec import Decoder, encode
from baton.proto.kv import Ask, Chunk, Done, Endpoint, Grant, Hello, Offers, ToSender
from baton.proto.ranks import Send

_QUEUED_PIECES = 4

_log = logging.getLogger(__name__)
_decoder: Decoder[ToSender] = Decoder(ToSender)
_Reply = TypeVar("_Reply", Offers, Grant)


@dataclass(frozen=True)
class Load:
    """This rank's part of one `Send` for one receiver."""

    send: Send
    shares: list[Share]
    computed: torch.cuda.Event | None


class Lane:
    """After any method has raised, it can only be closed. One thread uses it."""

    def __init__(self, pool: Pool, timeout: float) -> None:
        self._pool, self._timeout = pool, timeout
        self._writer: Writer | None = None
        self._socket: zmq.SyncSocket = zmq.Context.instance().socket(zmq.DEALER)
        for option, value in (
            (zmq.LINGER, 0),
            (zmq.SNDHWM, _QUEUED_PIECES),
            (zmq.SNDTIMEO, int(1000 * timeout)),
            (zmq.IPV6, 1),
            (zmq.IMMEDIATE, 1),
            # Whoever listens there later has another pool, so a connection that ends stays ended.
            (zmq.RECONNECT_IVL, -1),
        ):
            self._socket.set(option, value)

    @property
    def connected(self) -> bool:
        return bool(self._socket.poll(0, zmq.POLLOUT))

    def open(self, receiver: Endpoint, connectors: list[Connector]) -> None:
        """Takes the first of `connectors` that reaches the receiver."""
        self._socket.connect(receiver.address)
        offers, reasons = self._ask(Hello(), Offers).connectors, []
        for connector in connectors:
            try:
                if connector.name not in offers:
                    raise UnavailableError("the receiver does not offer it")
                heads = [range(*each) for each in receiver.heads]
                self._writer = connector.connect(offers[connector.name], heads)
            except UnavailableError as error:
                reasons.append(f"not {connector.name}: {error}")
                continue
            self._name, why = connector.name, "; ".join(reasons) or "the first choice here"
            _log.info("KV goes to %s over %s (%s)", receiver.address, self._name, why)
            return
        raise UnavailableError("; ".join(reasons))

    def carry(self, load: Load) -> bool:
        """False if the receiver no longer wants it."""
        assert self._writer is not None
        send, cache = load.send, self._pool.cache
        # Asked while the step still runs, so the answer costs no time.
        grant = self._ask(Ask(send.job, send.start, send.end, self._name), Grant)
        if grant.blocks is None:
            return False
        tokens = range(send.start, send.end)
        source = slots_of(send.blocks, cache.block_size, tokens)
        target = slots_of(grant.blocks, grant.block_size, tokens)
        if load.computed is not None:
            load.computed.synchronize()
        for _, _, group, heads in load.shares:
            count = max(
                self._writer.piece_bytes // (cache.groups[group].head_bytes * len(heads)), 1
            )
            for at in range(0, len(tokens), count):
                part = slice(at, at + count)
                payload = self._writer.write(Piece(group, heads, source[part], target[part]))
                chunk = Chunk(
                    group, (heads.start, heads.stop), tokens[part].start, tokens[part].stop
                )
                self._socket.send(encode(chunk), 0 if payload is None else zmq.SNDMORE)
                if payload is not None:
                    self._socket.send(payload, copy=False)
        self._socket.send(encode(Done()))
        return True

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._socket.close()

    def _ask(self, question: Hello | Ask, kind: type[_Reply]) -> _Reply:
        self._socket.send(encode(question))
        deadline = time.monotonic() + self._timeout
        while self._socket.poll(max(int(1000 * (deadline - time.monotonic())), 0)):
            if frame := self._socket.recv():  # an empty one only probes whether this end lives
                if isinstance(reply := _decoder.decode(frame), kind):
                    return reply
                raise ValueError(f"it answered with {type(reply).__name__}")
        raise TimeoutError(f"it did not answer in {self._timeout:g} s")
