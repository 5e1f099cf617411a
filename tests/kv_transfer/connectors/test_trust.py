"""What is checked before KV is trusted to a path between GPUs. Most of it is simulated on CPU."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from baton.kernels.state.cache import map_file
from baton.kv_transfer.connectors import cuda_ipc, gpudirect, shm
from baton.kv_transfer.connectors.base import UnavailableError
from baton.kv_transfer.connectors.mapped import MappedWriter
from baton.proto.ranks import Arrived
from tests.kv_transfer.connectors.test_choice import TABLE
from tests.kv_transfer.ranks import Setup, hand_over


@pytest.fixture
def setup():
    return Setup(connector="auto")


def on_card(card):
    """Runs the `cuda-ipc` connector on a CPU pool, with memory files in the driver's place."""

    def export(buffer):
        file = files[[each.data_ptr() for each in buffers].index(buffer.data_ptr())]
        return f"/proc/{os.getpid()}/fd/{file.fileno()}".encode(), 0

    def mapping(handle):
        with open(handle, "r+b", buffering=0) as file:
            memory = map_file(file)
        return SimpleNamespace(tensor=lambda _, size, __: memory[: size[0]], close=lambda: None)

    def start(connector, pool, options):
        files[:], buffers[:] = pool.cache.files, pool.cache.buffers
        init(connector, SimpleNamespace(on_gpu=True, cache=pool.cache), options)
        connector.pool = pool

    files, buffers, init = [], [], cuda_ipc.CudaIpcConnector.__init__
    cuda_ipc.export, cuda_ipc.Mapping, cuda_ipc.CudaIpcConnector.__init__ = export, mapping, start
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid=card)
    shm.ShmConnector.offer = lambda _: b""
    shm.ShmConnector.connect = no_shared_memory


def no_shared_memory(*_):
    raise UnavailableError("the pool is on a GPU")


def on_card_0():
    on_card(0)


def on_card_1():
    on_card(1)


def on_card_0_whose_writes_to_others_vanish():
    on_card(0)
    MappedWriter.write = lambda *_: None


def verdicts(side):
    return [each.intact for each in side.first.seen(Arrived) if each.intact is not None]


def ways(side):
    return [line.split()[5] for line in side.first.log if line.startswith("KV goes to")]


@pytest.mark.parametrize(("card", "checked"), [(on_card_0, []), (on_card_1, [True])])
def test_only_the_first_write_to_another_card_is_checked(sides, card, checked):
    sender, receiver = sides.start(prepare=on_card_0), sides.start(prepare=card)
    hand_over(sender, receiver, 1, cuts=(0, 16, 40))
    hand_over(sender, receiver, 2)
    assert (ways(sender), verdicts(receiver)) == (["cuda-ipc"], checked)


def test_a_path_that_loses_writes_is_left_and_its_kv_never_counts_as_arrived(sides):
    sender = sides.start(prepare=on_card_0_whose_writes_to_others_vanish)
    receiver = sides.start(prepare=on_card_1)
    receiver.expect(1, TABLE, range(16))
    sender.send(1, TABLE, range(16), receiver)
    (error,) = sender.errors(1, 16)
    assert "the first KV over cuda-ipc arrived damaged" in error
    assert receiver.first.wait(Arrived, job=1, intact=False).end == 0
    hand_over(sender, receiver, 2)
    assert ways(sender) == ["cuda-ipc", "zmq"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_between_two_real_cards(sides):
    sender, receiver = (sides.start(device=f"cuda:{card}") for card in range(2))
    hand_over(sender, receiver, behind_step=True)
    assert (ways(sender), verdicts(receiver)) == (["cuda-ipc"], [True])


@pytest.mark.parametrize("required", [False, True])
@pytest.mark.parametrize(("module", "dma_buf"), [(True, False), (False, True), (False, False)])
def test_staged_rdma_is_refused_or_named(monkeypatch, caplog, module, dma_buf, required):
    monkeypatch.setattr(gpudirect, "_PEER_MEMORY", [Path(__file__ if module else "/absent")])
    monkeypatch.setattr(gpudirect, "supports_dma_buf", lambda _: dma_buf)
    monkeypatch.setenv("UCX_IB_GPU_DIRECT_RDMA", "try")
    is_staged = not (module or dma_buf)
    if is_staged and required:
        with pytest.raises(UnavailableError, match="staged in host memory"):
            gpudirect.check_gpudirect(0, required)
    else:
        gpudirect.check_gpudirect(0, required)
        assert ("staged in host memory" in caplog.text) == is_staged
    assert os.environ["UCX_IB_GPU_DIRECT_RDMA"] == ("yes" if required else "try")
