"""Tests run both sets of kernels: on a GPU if there is one, else with Triton's interpreter."""

import os

import pytest
import torch

from baton.kernels.backend import torch_kernels, triton_kernels
from tests.kernels.interpreter import speed_up_interpreter
from tests.kernels.support import DEVICE, DTYPES

if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


@pytest.fixture
def triton_twins():
    pytest.importorskip("triton")
    if DEVICE.type == "cpu":
        speed_up_interpreter()
    return triton_kernels()


@pytest.fixture(params=["torch", "triton"])
def kernels(request):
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
