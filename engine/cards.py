"""Lists the host's GPUs without importing torch, which takes seconds."""

import glob
import os
import subprocess
import sys
from importlib import metadata
from typing import Any

from baton.proto.errors import SetupError

_NO_CARD = ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")
_NVIDIA_FILES = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so.1")  # Linux and WSL
_TORCH_SCRIPT = """
from torch import cuda
cuda.init()
print(*(cuda.get_device_properties(card).total_memory for card in range(cuda.device_count())))
"""
_TORCH_SECONDS = 120


def card_bytes() -> list[int]:
    """The memory of each visible card, in torch's order. It takes none of that memory.

    Raises SetupError if the host has a GPU that cannot be used.
    """
    try:
        from cuda.bindings import driver  # only torch's CUDA builds bring it

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError):  # the latter if the driver is missing or too old
        return _ask_torch()
    if status.name in _NO_CARD:
        return []
    _check("cuInit", status)
    count = _check("cuDeviceGetCount", *driver.cuDeviceGetCount())
    devices = [_check("cuDeviceGet", *driver.cuDeviceGet(card)) for card in range(count)]
    return [_check("cuDeviceTotalMem", *driver.cuDeviceTotalMem(device)) for device in devices]


def _check(function: str, status: Any, result: Any = None) -> Any:
    if status:
        raise SetupError(
            f"the GPU's driver is installed, but {function} fails with {status.name}: repair the "
            "driver (one that was just updated needs a reboot), or pass --device cpu"
        )
    return result


def _ask_torch() -> list[int]:
    """Asks torch, in a child process, if the host seems to have an NVIDIA or an AMD card."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_nvidia = not hidden and any(map(glob.glob, _NVIDIA_FILES))
    if not (has_nvidia or _torch_is_for_rocm()):
        return []
    command = [sys.executable, "-P", "-c", _TORCH_SCRIPT]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=_TORCH_SECONDS)
    except subprocess.TimeoutExpired:
        raise SetupError("the GPU's driver does not answer: pass --device cpu") from None
    if child.returncode and has_nvidia:
        cause = child.stderr.strip().rpartition("\n")[2].split(": ", 1)[-1].rstrip(".")
        raise SetupError(
            f"this host has a GPU, but torch cannot use it: {cause}. Install a torch that suits "
            "the card and its driver, or pass --device cpu"
        )
    return [int(size) for size in child.stdout.split()]


def _torch_is_for_rocm() -> bool:
    try:
        return "rocm" in metadata.version("torch")
    except metadata.PackageNotFoundError:
        return False
