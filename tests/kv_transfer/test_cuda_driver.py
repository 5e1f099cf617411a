"""The calls for CUDA IPC, through the real `cuda-bindings` to a fake driver."""

import sys

import pytest

from baton.kv_transfer import cuda_driver
from tests.support.fake_cuda import needs_bindings, run_with_driver

SCRIPT = """
from unittest.mock import Mock
import torch
from baton.kv_transfer.cuda_driver import DriverError, Mapping, export

torch.cuda.current_stream = Mock()
handle, offset = export(Mock(is_cuda=True, data_ptr=lambda: 2**33 + 512))
mapping = Mapping(handle)
array = mapping.__cuda_array_interface__
print(len(handle), offset, array["shape"], array["data"][0] - 2**40 - 2**33)
mapping.close()
try:
    Mapping(bytes(64))
except DriverError as error:
    print(error)
"""


@needs_bindings
def test_a_handle_keeps_all_its_bytes_and_a_failure_is_named(tmp_path):
    assert run_with_driver(tmp_path, SCRIPT).splitlines() == [
        "64 512 (4096,) 0",
        "cuIpcOpenMemHandle failed with CUDA_ERROR_INVALID_HANDLE",
    ]


@needs_bindings
def test_dma_buf_is_asked_of_the_right_card(tmp_path):
    script = "from baton.kv_transfer.cuda_driver import *; print(*map(supports_dma_buf, (0, 1)))"
    assert run_with_driver(tmp_path, script) == "False True"


def test_without_the_bindings_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(cuda_driver.DriverError, match="pip install cuda-bindings"):
        cuda_driver._driver()
