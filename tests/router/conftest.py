import pytest

from tests.router.fleet import PEER_TIMEOUT, replenish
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
