"""Tests run all sets of kernels: Triton's on a GPU if there is one, else with its interpreter."""

import os

import pytest
import torch

from baton.kernels.backend import cpu_kernels, torch_kernels, triton_kernels
from tests.kernels.interpreter import speed_up_interpreter
from tests.kernels.support import DEVICE, DTYPES

if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

# The tests of those kernels for which a CPU does not run the twin.
CPU_KERNELS = ("paged", "matmul", "quantized", "layers", "moe", "mxfp4", "sample", "rows")


@pytest.fixture
def triton_twins():
    pytest.importorskip("triton")
    if DEVICE.type == "cpu":
        speed_up_interpreter()
    return triton_kernels()


def pytest_generate_tests(metafunc):
    if "kernels" in metafunc.fixturenames:
        has_own = DEVICE.type == "cpu" and metafunc.module.__name__.endswith(CPU_KERNELS)
        metafunc.parametrize("kernels", ["torch", "triton"] + ["cpu"] * has_own, indirect=True)


@pytest.fixture
def kernels(request):
    if request.param == "cpu":
        return cpu_kernels()
    return torch_kernels() if request.param == "torch" else request.getfixturevalue("triton_twins")


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


@pytest.fixture
def fp8():
    if DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("float8 needs Ada or later")
    return torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
