"""The address of Redis moves to a new primary, and the old one stays up as a replica."""

import asyncio
import contextlib

import pytest
from redis import Redis

from baton.services.common.processes import free_port
from baton.services.common.settings import ClusterSettings
from baton.services.directory import Directory, Publisher, publisher
from baton.services.gateway.adapters import table
from baton.services.gateway.telemetry import peers
from tests.services.router.support import eventually, worker_info
from tests.support.cluster import Processes

pytestmark = pytest.mark.anyio


class Endpoint:
    """Like a Kubernetes service: new connections go to `port`, and old ones stay where they are."""

    def __init__(self, port):
        self.port = port

    async def connect(self, reader, writer):
        from_redis, to_redis = await asyncio.open_connection("127.0.0.1", self.port)
        await asyncio.gather(self._copy(reader, to_redis), self._copy(from_redis, writer))

    async def _copy(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(data)


async def test_every_client_follows_to_the_new_primary(redis_url, monkeypatch):
    monkeypatch.setattr(publisher, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(publisher, "LEASE_MILLISECONDS", 60_000)  # so the reader has none to reap
    monkeypatch.setattr(peers, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(table, "EXCHANGE_SECONDS", 0.05)

    async def names():
        return sorted(info.id for info in await directory.workers() or [])

    endpoint, new_port = Endpoint(int(redis_url.rpartition(":")[2])), free_port()
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(Processes()).start_redis(new_port)
        old = stack.enter_context(Redis.from_url(redis_url))
        new = stack.enter_context(Redis("127.0.0.1", new_port))
        server = await asyncio.start_server(endpoint.connect, "127.0.0.1", 0)
        stack.callback(server.close)
        url = f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        cluster = ClusterSettings(redis_url=url)
        directory = await stack.enter_async_context(contextlib.aclosing(Directory(url)))
        adapters = table.SharedTable(cluster, "model")
        stack.push_async_callback(adapters.aclose)
        stack.callback(asyncio.create_task(adapters.keep_in_sync()).cancel)
        await stack.enter_async_context(peers.Peers(cluster, "model", "gateway"))
        await stack.enter_async_context(Publisher(url, worker_info("a")))
        keys = ("baton:1:leases", "baton:1:gateways:model", "baton:1:adapter-readers:1:model")
        await eventually(lambda: old.exists(*keys), 3)
        assert await names() == ["a"]

        endpoint.port = new_port
        old.replicaof("127.0.0.1", free_port())  # a replica that is cut off, and keeps its data
        await eventually(lambda: new.exists(*keys), 3, seconds=5)
        await stack.enter_async_context(Publisher(url, worker_info("b")))
        await eventually(names, ["a", "b"], seconds=5)
