"""The GPUs that the driver shows, found without torch, whose import takes seconds."""

import contextlib
import ctypes
from importlib import metadata

from baton.proto.errors import SetupError

# The statuses for a host with no visible card, and for CUDA's stub in place of a driver.
_NO_CARD = (100, 34)
_CUDA_CALLS = ("cuInit", "cuDeviceGetCount", "cuDeviceGet", "cuDeviceTotalMem_v2")
_HIP_CALLS = ("hipInit", "hipGetDeviceCount", "hipDeviceGet", "hipDeviceTotalMem")


def card_bytes(cuda_library: str = "libcuda.so.1") -> list[int]:
    """The memory of each visible card, in torch's order. Raises SetupError if the driver is broken.

    It makes no context on a card, and so takes none of that memory.
    """
    for library, calls in ((_hip_library(), _HIP_CALLS), (cuda_library, _CUDA_CALLS)):
        with contextlib.suppress(OSError):  # that driver is not installed
            if library:
                return _ask(ctypes.CDLL(library), calls)
    return []


def _hip_library() -> str | None:
    """The HIP runtime that a ROCm build of torch ships with."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        return str(metadata.distribution("torch").locate_file("torch/lib/libamdhip64.so"))
    return None


def _ask(driver: ctypes.CDLL, calls: tuple[str, str, str, str]) -> list[int]:
    init, get_count, get_device, get_memory = calls

    def call(name: str, *arguments: object) -> bool:
        if (status := driver[name](*arguments)) not in (0, *_NO_CARD):
            raise SetupError(
                f"the GPU's driver is installed, but {name} fails with error {status}: repair the "
                "driver (one that was just updated needs a reboot), or pass --device cpu"
            )
        return not status

    count, device, size = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    if not (call(init, 0) and call(get_count, ctypes.byref(count))):
        return []
    sizes = []
    for card in range(count.value):
        call(get_device, ctypes.byref(device), card)
        call(get_memory, ctypes.byref(size), device)
        sizes.append(size.value)
    return sizes
