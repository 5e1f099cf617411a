import pytest
import torch

from tests.kv_transfer.ranks import Setup, Sides, needs_nixl

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SECRET = "known to every rank of these tests"
WAYS = [
    pytest.param(Setup(connector="zmq", secret=SECRET), id="zmq"),
    pytest.param(
        Setup(connector="zmq", secret=SECRET, encrypt=True),
        id="zmq-encrypted",
        marks=pytest.mark.slow,
    ),
    pytest.param(Setup(connector="shm"), id="shm"),
    pytest.param(Setup(connector="nixl"), id="nixl", marks=[needs_nixl, pytest.mark.slow]),
    *(
        pytest.param(Setup(connector=name, device="cuda:0"), id=f"{name}-gpu", marks=needs_gpu)
        for name in ("cuda-ipc", "zmq")
    ),
    pytest.param(
        Setup(connector="nixl", device="cuda:0"), id="nixl-gpu", marks=[needs_gpu, needs_nixl]
    ),
]


@pytest.fixture(params=WAYS)
def setup(request):
    """Each way to move KV. A module overrides this to have one."""
    return request.param


@pytest.fixture
def sides(setup):
    sides = Sides(setup)
    yield sides
    sides.close()
