"""How a trainer's tensors are packed, named and mapped, with no server."""

import base64
import ctypes
import os
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.kv_transfer import cuda_driver
from baton.proto.errors import SetupError
from baton.proto.weights import Map, TensorInfo
from baton.services.gateway.api.training.ipc_handles import read_handles
from baton.services.worker.weights.groups import nccl_id
from baton.services.worker.weights.mapped import checksum
from baton.services.worker.weights.packing import lay_out
from baton.services.worker.weights.sleep import SleepStore
from baton.services.worker.weights.staging import Staging
from tests.support.fake_cuda import needs_bindings, run_with_driver

CPU = torch.device("cpu")


def cuts(layout):
    return layout.offsets, [(part.start, part.stop) for part in layout.broadcasts]


def test_each_packing():
    sizes = [20, 30, 100, 4]
    assert cuts(lay_out(sizes, "none", 64))[1] == [(0, 20), (20, 50), (50, 150), (150, 154)]
    assert cuts(lay_out(sizes, "whole", 64)) == ([0, 20, 50, 150], [(0, 150), (150, 154)])
    assert cuts(lay_out(sizes, "aligned", 64)) == (
        [0, 32, 64, 176],
        [(0, 62), (64, 128), (128, 180)],
    )
    assert lay_out([16, 32], "unknown", 64) == lay_out([16, 32], "whole", 64)
    with pytest.raises(SetupError, match="--trainer-vllm-version"):
        lay_out([48, 48, 48], "unknown", 64)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 200), min_size=1), st.sampled_from(["none", "whole", "aligned"]))
def test_every_byte_is_broadcast_once(sizes, packing):
    layout = lay_out(sizes, packing, 64)
    sent = [byte for part in layout.broadcasts for byte in part]
    own = [b for at, size in zip(layout.offsets, sizes, strict=True) for b in range(at, at + size)]
    assert len(sent) == len(set(sent))
    assert len(own) == len(set(own) & set(sent))


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


def test_an_nccl_id_is_found_in_its_pickle():
    data = bytes(range(128))
    assert nccl_id(pickle.dumps(UniqueId.from_buffer_copy(data))) == data


def pickled(*handles):
    return base64.b64encode(pickle.dumps(list(handles))).decode()


def arguments(shape=(2, 3), strides=(3, 1), handle=b"\x01c" + bytes(range(64))):
    """As torch's `reduce_tensor` gives them for a tensor on a card."""
    tensor = torch.Tensor, torch.Size(shape), strides, 5, torch.storage.TypedStorage, torch.float32
    return {"": (*tensor, 0, handle, 4096, 512, False, b"/torch_1", 7, bytes(64), True)}


def test_ipc_handles_are_read_and_never_run(tmp_path):
    info = [TensorInfo("w", "float32", (2, 3))]
    first, second = read_handles(pickled(arguments(), arguments()), 2 * info)
    assert first == second
    assert (first[""].handle, first[""].offset) == (bytes(range(64)), 512 + 5 * 4)

    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for text, message in (
        (pickled(Call()), "reduce_tensor"),
        (pickled(arguments(strides=(1, 2))), "contiguous"),
        (pickled(arguments(handle=b"\x01e" + bytes(99))), "expandable_segments"),
        (pickled(arguments())[:40], None),
        ("?", None),
    ):
        with pytest.raises(ValueError, match=message):
            read_handles(text, info)
    assert not (tmp_path / "made").exists()


def test_mapped_tensors_are_read_in_place_until_their_owner_changes_them(monkeypatch):
    memory, calls = torch.arange(1024.0), []

    class Mapping:  # of a card that is this process's memory
        def __init__(self, handle):
            self.close = lambda: calls.append("close")

        def tensor(self, offset, shape, dtype):
            return memory[offset // 4 :][:6].view(shape)

    monkeypatch.setattr(cuda_driver, "Mapping", Mapping)
    release = staticmethod(lambda *counter: calls.append(counter))
    monkeypatch.setattr(torch.UntypedStorage, "_release_ipc_counter_cuda", release)
    staging, info = Staging(CPU, torch.float32, 0), (TensorInfo("w", "float32", (2, 3)),)
    staging.begin()
    staging.map(Map(info, read_handles(pickled(arguments()), info), releasing_ranks=(0,)))
    source = staging.seal().source
    assert source.read("w", (2, 3)).flatten().tolist() == list(range(133, 139))
    assert source.is_unchanged()
    memory[135] += 1
    assert not source.is_unchanged()
    staging.discard()
    assert calls == ["close", (b"/torch_1", 7)]


@pytest.mark.parametrize("size", [1, 7, 2**19 + 3])
def test_a_checksum_sees_any_bit_and_any_order(size):
    values = torch.randn(size + 1).bfloat16()[1:]
    sums = {checksum(values), checksum(values.clone())}
    for place in {0, size // 2, size - 1}:
        other = values.clone()
        other[place] *= -1
        assert checksum(other) not in sums
    assert len(sums) == 1
    assert size == 1 or checksum(values.flip(0)) not in sums


def test_sleep_frees_memory_and_keeps_addresses():
    store = SleepStore()
    (matrix,) = store.get("m", lambda: [torch.ones(64, 64)])
    pool = store.pool_allocator(8192, CPU).fill_(1)
    places = matrix.data_ptr(), pool.data_ptr()
    store.sleep(CPU, keeps_weights=True)
    assert matrix.sum() == pool.sum() == 0  # the pages have gone back to the system
    store.wake("weights")
    assert matrix.all()
    assert (matrix.data_ptr(), pool.data_ptr()) == places


@needs_bindings
def test_a_reservation_maps_and_unmaps_whole_pages(tmp_path):
    script = """
from baton.kv_transfer.cuda_driver import Reservation
region = Reservation(5000, 1)
for step in (region.free, region.free, region.restore, region.restore):
    step()
del region, step
"""
    there, gone = ["create 8192 on 1", "map 65536 8192", "release", "allow 1"], ["unmap 65536 8192"]
    assert run_with_driver(tmp_path, script).splitlines() == there + gone + there + gone
