"""Shares device memory between processes, and frees it under fixed addresses, with CUDA's driver.

torch's own sharing is made for one reader, and counts references in files. A pool has any number
of writers, which may die at any time.
"""

import ctypes
import weakref
from typing import Any

import torch
from torch import Tensor

_HANDLE_BYTES = 64  # CU_IPC_HANDLE_SIZE


class DriverError(RuntimeError):
    pass


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:  # only torch's CUDA builds bring it
        raise DriverError(f"{error}: with an NVIDIA card, pip install cuda-bindings") from error
    return driver


def _call(function: str, *arguments: object) -> list[Any]:
    """Calls the driver, and returns the call's results without its status."""
    status, *results = getattr(_driver(), function)(*arguments)
    if status:
        raise DriverError(f"{function} failed with {status.name}")
    return list(results)


def export(tensor: Tensor) -> tuple[bytes, int]:
    """An IPC handle of the allocation that holds `tensor`, and the tensor's offset in it."""
    if not tensor.is_cuda:
        raise DriverError("the memory is not on a GPU")
    base, _ = _call("cuMemGetAddressRange", tensor.data_ptr())
    (handle,) = _call("cuIpcGetMemHandle", base)
    # Newer bindings give a handle's bytes only by their address.
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES), tensor.data_ptr() - int(base)


def supports_dma_buf(card: int) -> bool:
    """True if the driver can hand the card's memory to another device's driver."""
    attribute = _driver().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED
    return bool(_call("cuDeviceGetAttribute", attribute, *_call("cuDeviceGet", card))[0])


class Mapping:
    """Another process's allocation, mapped into this one.

    The memory stays allocated until `close`, even if its owner dies.
    """

    def __init__(self, handle: bytes) -> None:
        if len(handle) != _HANDLE_BYTES:
            raise DriverError("the handle is malformed")
        torch.cuda.current_stream().synchronize()  # binds this thread to the device's context
        driver = _driver()
        opened = driver.CUipcMemHandle()
        ctypes.memmove(opened.getPtr(), handle, _HANDLE_BYTES)
        flags = int(driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        (self._base,) = _call("cuIpcOpenMemHandle", opened, flags)
        _, size = _call("cuMemGetAddressRange", self._base)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (int(self._base), False),
            "version": 2,
        }

    def tensor(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        return torch.as_tensor(self).narrow(0, offset, size).view(dtype).view(shape)

    def close(self) -> None:
        _call("cuIpcCloseMemHandle", self._base)


class Reservation:
    """Device memory that can be freed and restored, with other contents, at the same address.

    It has no IPC handle of the kind that `export` gives.
    """

    def __init__(self, size: int, card: int) -> None:
        driver = _driver()
        self._kind, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._kind.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, card
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        (page,) = _call("cuMemGetAllocationGranularity", self._kind, least)
        self._size = size + -size % page
        self._base = int(_call("cuMemAddressReserve", self._size, 0, 0, 0)[0])
        self._unmap: weakref.finalize[..., Reservation] | None = None
        self.restore()
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self._base, False),
            "version": 2,
        }

    def tensor(self) -> Tensor:
        """The memory as a byte tensor that keeps this object alive. Do not call it while freed."""
        return torch.as_tensor(self)

    def free(self) -> None:
        unmap, self._unmap = self._unmap, None
        if unmap:
            unmap()

    def restore(self) -> None:
        if self._unmap:
            return
        (memory,) = _call("cuMemCreate", self._size, self._kind, 0)
        try:
            _call("cuMemMap", self._base, self._size, 0, memory, 0)
        finally:
            _call("cuMemRelease", memory)  # so that unmapping frees it
        self._unmap = weakref.finalize(self, _call, "cuMemUnmap", self._base, self._size)
        self._unmap.atexit = False
        _call("cuMemSetAccess", self._base, self._size, [self._access], 1)
