import pytest

from baton.services import link
from baton.services.router import router as router_module
from tests.router.fleet import PEER_TIMEOUT, replenish
from tests.router.stage import Stage
from tests.support.cluster import Cluster


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="package")
def shared_cluster(tiny_model):
    with Cluster(tiny_model, gateway_flags=PEER_TIMEOUT) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    replenish(shared_cluster)
    yield shared_cluster
    shared_cluster.wait_idle()


@pytest.fixture
async def stage(redis_url, monkeypatch):
    monkeypatch.setattr(link, "PING_SECONDS", 0.02)
    monkeypatch.setattr(router_module, "POLL_SECONDS", 0.02)
    async with Stage(redis_url) as stage:
        await stage.start()
        yield stage
