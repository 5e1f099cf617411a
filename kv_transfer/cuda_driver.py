"""Sharing device memory between processes, through the CUDA driver.

torch's own sharing is made for one reader and counts references in files. A pool has any number
of writers, which may die at any time.
"""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

_LAZY_PEER_ACCESS = 1


class DriverError(RuntimeError):
    pass


class _Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:  # as on ROCm
        raise DriverError(f"there is no CUDA driver: {error}") from error


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise DriverError(f"{function} failed with {(name.value or b'').decode() or status}")


def _allocation(address: int) -> tuple[int, int]:
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    _call(
        "cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)
    )
    return base.value, size.value


def export(tensor: Tensor) -> tuple[bytes, int]:
    """A handle of the allocation that holds `tensor`, and the tensor's offset in it."""
    if not tensor.is_cuda:
        raise DriverError("the memory is not on a GPU")
    base, handle = _allocation(tensor.data_ptr())[0], _Handle()
    _call("cuIpcGetMemHandle", ctypes.byref(handle), ctypes.c_uint64(base))
    return bytes(handle), tensor.data_ptr() - base


class Mapping:
    """Another process's allocation. It stays allocated, even if its owner dies, until `close`."""

    def __init__(self, handle: bytes) -> None:
        if len(handle) != ctypes.sizeof(_Handle):
            raise DriverError("the handle is malformed")
        torch.cuda.current_stream().synchronize()  # binds this thread to the device's context
        self._base = ctypes.c_uint64()
        opened = _Handle.from_buffer_copy(handle)
        _call("cuIpcOpenMemHandle_v2", ctypes.byref(self._base), opened, _LAZY_PEER_ACCESS)
        self.__cuda_array_interface__ = {
            "shape": (_allocation(self._base.value)[1],),
            "typestr": "|u1",
            "data": (self._base.value, False),
            "version": 2,
        }

    def tensor(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        return torch.as_tensor(self).narrow(0, offset, size).view(dtype).view(shape)

    def close(self) -> None:
        _call("cuIpcCloseMemHandle", self._base)
