"""The store of objects, on a real Redis and on the one that `baton up` falls back to."""

import asyncio
import os

import pytest
import redis

from baton.services.common.keys import Tenant
from baton.services.common.processes import free_port, python_module
from baton.services.common.settings import ClusterSettings
from baton.services.gateway.errors import ApiError
from baton.services.gateway.storage.objects import ObjectStore
from baton.services.gateway.tenants import current_tenant
from baton.services.launcher.local_redis import wait_until_listening
from tests.support.cluster import Processes

pytestmark = pytest.mark.anyio
CAPACITY, SECRET = 2**17, "a secret of this test"


@pytest.fixture(params=["redis", pytest.param("embedded", marks=pytest.mark.slow)])
def url(request):
    if request.param == "redis":
        yield request.getfixturevalue("redis_url")
        return
    with Processes() as processes:
        port = free_port()
        command = [*python_module("baton.services.launcher.embedded_redis"), port]
        wait_until_listening(processes.start("redis", command).process, port)
        yield f"redis://127.0.0.1:{port}"


@pytest.fixture
async def new_store(url):
    stores = []

    def new(seconds=60, secret=SECRET):
        cluster = ClusterSettings(redis_url=url, cluster_secret=secret)
        stores.append(ObjectStore(cluster, "notes", seconds, CAPACITY))
        return stores[-1]

    current_tenant.set(Tenant())
    yield new
    for store in stores:
        await store.aclose()


async def fill(store, owner, count):
    """Stores objects of which 20 fit."""
    current_tenant.set(Tenant(owner=owner))
    for number in range(count):
        await store.put(str(number), {"text": os.urandom(5400)})


async def held(store, owner):
    current_tenant.set(Tenant(owner=owner))
    return [number for number in range(40) if await store.get(str(number), "text")]


async def test_a_flood_pushes_out_only_its_own_oldest_objects(new_store):
    store = new_store()
    await fill(store, "quiet", 3)
    await fill(store, "quiet", 3)  # replacing counts once
    await fill(store, "loud", 40)
    assert await held(store, "quiet") == [0, 1, 2]
    kept = await held(store, "loud")
    assert (len(kept), kept[-1], kept[0] > 15) == (17, 39, True)
    with pytest.raises(ApiError, match="bytes at most"):
        await store.put("large", {"text": os.urandom(CAPACITY // 16)})


async def test_expired_objects_give_their_room_back(new_store):
    lasting = new_store()
    await fill(lasting, "late", 1)
    await fill(new_store(0.05), "early", 9)
    await asyncio.sleep(0.06)
    await fill(lasting, "late", 20)
    assert (await held(lasting, "early"), len(await held(lasting, "late"))) == ([], 20)


@pytest.mark.parametrize("index", ["expiry", "usage", "sizes"])
async def test_storing_goes_on_after_redis_has_dropped_an_index(new_store, url, index):
    store = new_store()
    await fill(store, "one", 20)
    with redis.Redis.from_url(url) as client:
        assert client.delete(f"baton:1:objects:1:notes:{index}")
    await fill(store, "two", 25)
    assert 24 in await held(store, "two")


async def test_another_secret_or_a_changed_object_reads_as_nothing(new_store, url):
    store = new_store()
    await store.put("a", {"one": b"1", "two": b"2"})
    assert await new_store().get("a", "one") == b"1"
    assert await new_store(secret="another long secret").get("a", "one") is None
    with redis.Redis.from_url(url) as client:
        (key,) = client.keys("baton:1:objects:1:notes:*:*")
        client.hset(key, mapping={"one": client.hget(key, "two"), "two": b"x"})
    assert await store.get("a", "one") is await store.get("a", "two") is None
