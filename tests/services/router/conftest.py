import pytest

from baton.services.common import link
from baton.services.directory import reader
from baton.services.router import router as router_module
from tests.services.router.fleet import Fleet, replenish
from tests.services.router.stage import Stage


@pytest.fixture(scope="module")
def shared_cluster(tiny_model, tmp_path_factory):
    with Fleet(tiny_model, tmp_path_factory.mktemp("fleet")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    replenish(shared_cluster)
    yield shared_cluster
    shared_cluster.wait_idle()


@pytest.fixture
async def stage(redis_url, monkeypatch):
    monkeypatch.setattr(link, "PING_SECONDS", 0.02)
    monkeypatch.setattr(link, "PAUSE_SECONDS", 1)
    monkeypatch.setattr(router_module, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(router_module, "RESEND_SECONDS", 0.02)
    monkeypatch.setattr(reader, "LOOKUP_SECONDS", 10)  # a busy host is not a lost Redis
    async with Stage(redis_url) as stage:
        await stage.start()
        yield stage


@pytest.fixture(scope="module", autouse=True)
def _own_kernels(own_kernels):
    """A worker that compiled a kernel for the others would look slower than they to a router."""
