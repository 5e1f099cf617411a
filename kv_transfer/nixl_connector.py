"""One-sided writes into another rank's pool, by NIXL."""

import contextlib
import ipaddress
import logging
import os
import socket
from urllib.parse import urlsplit

import msgspec
import numpy as np
import psutil
from numpy.typing import NDArray

from baton.kernels.cache import Group
from baton.kv_transfer.connector import Connector, Options, Peer, Piece, UnavailableError, Writer
from baton.kv_transfer.nixl_agent import Agent, Transport, Write, rdma_ports
from baton.kv_transfer.pool import Pool, runs

_log = logging.getLogger(__name__)


class _Offer(msgspec.Struct):
    transport: Transport
    metadata: bytes
    gpu: int | None
    addresses: list[int]  # of each group's tensor


def byte_spans(piece: Piece, *sides: tuple[int, Group, tuple[int, ...]]) -> NDArray[np.int64]:
    """Rows of source address, target address and length, as few as the two layouts allow.

    Each side is a group's address, the group, and its shape.
    """
    (_, group, source_shape), (_, _, target_shape) = sides
    token_bytes = group.layout.head_dim * group.dtype.itemsize
    cuts = runs(piece.source_slots, source_shape[4], piece.target_slots, target_shape[4])
    layers, planes, columns = piece.region.layers, group.layout.planes, []
    for index, (address, held, (_, _, blocks, heads, block_size, _)) in enumerate(sides):
        block, offset = cuts[:, 2 * index, None], cuts[:, 2 * index + 1, None]
        head = np.array(piece.region.heads) - held.heads.start
        first_plane = (layers.start - held.layers.start) * planes
        plane = first_plane + np.arange(len(layers) * planes)[:, None, None]
        tokens = ((plane * blocks + block) * heads + head) * block_size + offset
        columns.append((address + tokens * token_bytes).ravel())  # by plane, run and head
    source, target = columns
    length = np.broadcast_to(cuts[:, 4, None] * token_bytes, tokens.shape).ravel()
    adjacent = (np.diff(source) == length[:-1]) & (np.diff(target) == length[:-1])
    first = np.flatnonzero(np.append(True, ~adjacent))
    return np.stack([source[first], target[first], np.add.reduceat(length, first)], axis=1)


class NixlWriter(Writer):
    one_sided = True
    piece_bytes = 64 * 2**20  # each must arrive within the timeout

    def __init__(self, pool: Pool, agent: Agent, offer: _Offer, peer: Peer, timeout: float) -> None:
        self.manner = f"{agent.transport} on {agent.devices}"
        self._cache, self._agent, self._offer, self._peer = pool.cache, agent, offer, peer
        self._timeout, self._name = timeout, agent.meet(offer.metadata)
        self._unfinished: Write | None = None

    def write(self, piece: Piece) -> None:
        index, tensor = piece.region.group, self._cache.tensors[piece.region.group]
        spans = byte_spans(
            piece,
            (tensor.data_ptr(), self._cache.groups[index], tensor.shape),
            (self._offer.addresses[index], self._peer.groups[index], self._peer.shape(index)),
        )
        self._write_spans(spans)

    def try_path(self) -> None:
        """Writes a little of the block that belongs to nobody."""
        tensor = self._cache.tensors[0]
        self._write_spans(
            np.array([[tensor.data_ptr(), self._offer.addresses[0], tensor.itemsize]])
        )

    def _write_spans(self, spans: NDArray[np.int64]) -> None:
        self._unfinished = self._agent.prepare(self._name, self._offer.gpu, spans)
        self._unfinished.run(self._timeout)
        self._unfinished.release()
        self._unfinished = None

    def still_writing(self) -> bool:
        return self._unfinished is not None and self._unfinished.pending()

    def close(self) -> None:
        if self._unfinished is not None:
            self._unfinished.release()
        self._agent.leave(self._name)


class NixlConnector(Connector):
    name = "nixl"

    def __init__(self, pool: Pool, options: Options) -> None:
        super().__init__(pool, options)
        if options.encrypt:
            raise UnavailableError("it cannot encrypt, as --encrypt-kv demands")
        self._agent = agent = Agent(*choose_transport(options), pool.cache.tensors)
        addresses = [tensor.data_ptr() for tensor in pool.cache.tensors]
        self._offer = _Offer(agent.transport, agent.metadata, agent.gpu, addresses)
        level = logging.INFO if agent.transport == "RDMA" else logging.WARNING
        _log.log(level, "NIXL uses %s on %s", agent.transport, agent.devices)

    def offer(self) -> bytes:
        return msgspec.msgpack.encode(self._offer)

    def connect(self, offer: bytes, peer: Peer) -> Writer:
        theirs, writer = msgspec.msgpack.decode(offer, type=_Offer), None
        if theirs.transport != self._agent.transport:
            raise UnavailableError(
                f"it uses {theirs.transport} there, {self._agent.transport} here"
            )
        try:
            writer = NixlWriter(self.pool, self._agent, theirs, peer, self.options.timeout)
            writer.try_path()
        except Exception as error:  # NIXL's errors have no base of their own
            if writer is not None:
                writer.close()
            raise UnavailableError(f"a trial write failed: {error}") from error
        return writer


def choose_transport(options: Options) -> tuple[Transport, str]:
    """The kind of transport, and UCX's names of the devices."""
    host, loopback = urlsplit(options.address).hostname, False
    with contextlib.suppress(OSError):  # a name may be known to other hosts only
        host = str(socket.getaddrinfo(host, None)[0][4][0])
        loopback = ipaddress.ip_address(host).is_loopback
    named = os.environ.get("UCX_NET_DEVICES", "all")
    ports = [port for port in rdma_ports() if named == "all" or port in named.split(",")]
    wanted = options.connector == "nixl" or options.require_rdma
    if ports and (wanted or not loopback):
        return "RDMA", ",".join(ports)
    if ports:
        raise UnavailableError("this worker listens on loopback only")
    if options.require_rdma or not wanted:  # over TCP it is no faster than zmq, and less guarded
        among = "" if named == "all" else f" among UCX_NET_DEVICES={named}"
        raise UnavailableError(f"no RDMA port is up{among}")
    if options.curve_secret_for(options.address):
        raise UnavailableError(
            "no RDMA port is up, and over TCP it cannot encrypt: use zmq, or pass --no-encrypt-kv"
        )
    if named != "all":
        return "TCP", named
    # Or UCX would listen on every interface.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            return "TCP", interface
    raise UnavailableError(f"no interface has the address {host}: name one in UCX_NET_DEVICES")
