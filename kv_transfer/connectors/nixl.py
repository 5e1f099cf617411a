"""Writes KV into another rank's pool with NIXL, normally by RDMA."""

import contextlib
import ipaddress
import logging
import os
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

import msgspec
import numpy as np
import psutil
from numpy.typing import NDArray

from baton.kernels.state.pool_layout import PoolLayout
from baton.kv_transfer.connectors.base import Connector, Options, Piece, UnavailableError, Writer
from baton.kv_transfer.connectors.gpudirect import check_gpudirect
from baton.kv_transfer.connectors.nixl_agent import Agent, Transport, Write, rdma_ports
from baton.kv_transfer.pool import Pool, runs

_log = logging.getLogger(__name__)


class _Offer(msgspec.Struct):
    transport: Transport
    metadata: bytes
    gpu: int | None
    addresses: list[int]  # of each buffer


def byte_spans(piece: Piece, *sides: tuple[Sequence[int], PoolLayout]) -> NDArray[np.int64]:
    """The copies that move a piece, as rows of source address, target address and length.

    `sides` are the source and the target, each as its buffers' addresses and its layout. Copies
    that are adjacent in both pools are merged.
    """
    index, layers, heads = piece.region
    places = [pool.place(index) for _, pool in sides]
    cuts = runs(piece.source_slots, places[0].shape[4], piece.target_slots, places[1].shape[4])
    columns = []
    for side, ((addresses, pool), place) in enumerate(zip(sides, places, strict=True)):
        held = pool.shards[index]
        strides = np.array(place.strides) * held.dtype.itemsize
        layer = (np.array(layers) - held.layers.start) * strides[0]
        plane = np.arange(held.layout.planes) * strides[1]
        run = cuts[:, 2 * side] * strides[2] + cuts[:, 2 * side + 1] * strides[4]
        head = (np.array(heads) - held.heads.start) * strides[3]
        offsets = sum(np.ix_(layer, plane, run, head), np.array(place.offset))
        columns.append(addresses[place.buffer] + offsets.ravel())
    source, target = columns
    length = np.broadcast_to(cuts[:, 4, None] * strides[4], offsets.shape).ravel()
    adjacent = (np.diff(source) == length[:-1]) & (np.diff(target) == length[:-1])
    first = np.flatnonzero(np.append(True, ~adjacent))
    return np.stack([source[first], target[first], np.add.reduceat(length, first)], axis=1)


class NixlWriter(Writer):
    one_sided = True
    piece_bytes = 64 * 2**20  # each must arrive within the timeout

    def __init__(
        self, pool: Pool, agent: Agent, offer: _Offer, peer: PoolLayout, timeout: float
    ) -> None:
        self.description = f"{agent.transport} on {agent.devices}"
        self._cache, self._agent, self._offer, self._peer = pool.cache, agent, offer, peer
        self._timeout, self._name = timeout, agent.add_peer(offer.metadata)
        self._unfinished: Write | None = None

    def write(self, piece: Piece) -> None:
        ours = [buffer.data_ptr() for buffer in self._cache.buffers], self._cache.layout
        self._write_spans(byte_spans(piece, ours, (self._offer.addresses, self._peer)))

    def trial_write(self) -> None:
        """Tests the route by writing one byte of block 0, which no sequence uses."""
        ours = self._cache.buffers[0].data_ptr()
        self._write_spans(np.array([[ours, self._offer.addresses[0], 1]]))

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
        self._agent.remove_peer(self._name)


class NixlConnector(Connector):
    name = "nixl"

    def __init__(self, pool: Pool, options: Options) -> None:
        super().__init__(pool, options)
        if options.encrypt:
            raise UnavailableError("it cannot encrypt, as --encrypt-kv demands")
        transport, devices = choose_transport(options)
        if transport == "RDMA" and pool.on_gpu:
            check_gpudirect(pool.cache.device.index or 0, options.require_rdma)
        self._agent = agent = Agent(transport, devices, pool.cache.buffers)
        addresses = [buffer.data_ptr() for buffer in pool.cache.buffers]
        self._offer = _Offer(agent.transport, agent.metadata, agent.gpu, addresses)
        level = logging.INFO if agent.transport == "RDMA" else logging.WARNING
        _log.log(level, "NIXL uses %s on %s", agent.transport, agent.devices)

    def offer(self) -> bytes:
        return msgspec.msgpack.encode(self._offer)

    def connect(self, offer: bytes, peer: PoolLayout) -> Writer:
        theirs, writer = msgspec.msgpack.decode(offer, type=_Offer), None
        if theirs.transport != self._agent.transport:
            raise UnavailableError(
                f"it uses {theirs.transport} there, {self._agent.transport} here"
            )
        try:
            writer = NixlWriter(self.pool, self._agent, theirs, peer, self.options.timeout)
            writer.trial_write()
        except Exception as error:  # NIXL's errors have no base of their own
            if writer is not None:
                writer.close()
            raise UnavailableError(f"a trial write failed: {error}") from error
        return writer


def choose_transport(options: Options) -> tuple[Transport, str]:
    """Picks RDMA or TCP, and the devices for UCX. Raises `UnavailableError` if neither fits."""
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
    if options.require_rdma or not wanted:  # over TCP, NIXL is no faster than zmq, and less safe
        among = "" if named == "all" else f" among UCX_NET_DEVICES={named}"
        raise UnavailableError(f"no RDMA port is up{among}")
    if options.encryption_secret_for(options.address):
        raise UnavailableError(
            "no RDMA port is up, and over TCP it cannot encrypt: use zmq, or pass --no-encrypt-kv"
        )
    if named != "all":
        return "TCP", named
    # Name the worker's own interface, or UCX would listen on all of them.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            return "TCP", interface
    raise UnavailableError(f"no interface has the address {host}: name one in UCX_NET_DEVICES")
