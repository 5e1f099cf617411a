"""The weight store of CPU workers that share one copy, in a file that the launcher keeps open.

The file is a row of records, one for each `get`. The first worker to want a record makes and
appends it, under a lock. All map it copy-on-write, so a worker that updates its weights changes no
other's. A record's header is written last, so one that a dying worker left is overwritten.
"""

import ctypes
import fcntl
import mmap
import os
import struct
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, cast, get_args

import msgspec
import torch
from torch import Tensor

from baton.kernels.linear.packed import ExpertsWeight
from baton.models.loading.store import Weights, WeightStore
from baton.proto.errors import SetupError
from baton.services.common.shared_weights.locks import lock
from baton.services.common.shared_weights.setup import LOAD_SECONDS

_HEADER = struct.Struct("3q")  # where the description starts and ends, and the next record starts
_ALIGNMENT = 64
_CLASSES = {each.__name__: each for each in get_args(ExpertsWeight)}


class FileStore(WeightStore):
    def __init__(self, path: str) -> None:
        self._file, self._end = os.open(path, os.O_RDWR), 0
        self._records: dict[str, tuple[int, int, Any]] = {}  # its start, its end, and its forms
        self._tensors: dict[int, Tensor] = {}  # by place in the file

    def open(self, identity: str) -> None:
        self._identity = identity

    def loaded_bytes(self) -> int:
        return os.fstat(self._file).st_size

    def get(self, name: str, make: Callable[[], Weights]) -> Weights:
        key = f"{self._identity} {name}"
        if key not in self._records:
            complaint = f"the shared weights were not loaded after {LOAD_SECONDS} s"
            lock(self._file, fcntl.LOCK_EX, LOAD_SECONDS, complaint)
            try:
                self._read_new_records()
                if key not in self._records:
                    self._append(key, make())
                    self._read_new_records()
            finally:
                fcntl.flock(self._file, fcntl.LOCK_UN)
        start, end, forms = self._records[key]
        return cast(Weights, list(self._restore(forms, _map(self._file, start, end), start)))

    def _read_new_records(self) -> None:
        while any(header := os.pread(self._file, _HEADER.size, self._end)):
            start, end, following = _HEADER.unpack(header)
            key, forms = msgspec.msgpack.decode(os.pread(self._file, end - start, start))
            self._records[key], self._end = (self._end, end, forms), following

    def _append(self, key: str, weights: Weights) -> None:
        os.ftruncate(self._file, self._end)
        places = {tensor.data_ptr(): place for place, tensor in self._tensors.items()}
        end = self._end + _ALIGNMENT

        def describe(value: Any) -> tuple[Any, ...]:
            nonlocal end
            if isinstance(value, Tensor):
                if (place := places.get(value.data_ptr())) is None:  # else it is a tied head
                    place, data = end, value.contiguous().view(-1).view(torch.uint8)
                    end += self._write(data.numpy().data, place) + -len(data) % _ALIGNMENT
                return "tensor", place, tuple(value.shape), describe(value.dtype)
            if isinstance(value, torch.dtype):
                return "dtype", str(value).removeprefix("torch.")
            if isinstance(value, tuple | list):
                return "tuple", *map(describe, value)
            if is_dataclass(value):
                return type(value).__name__, *map(describe, vars(value).values())
            return "plain", value

        description = msgspec.msgpack.encode((key, describe(weights)))
        stop = end + self._write(memoryview(description), end)
        header = _HEADER.pack(end, stop, stop + -stop % mmap.ALLOCATIONGRANULARITY)
        self._write(memoryview(header), self._end)

    def _write(self, data: memoryview, place: int) -> int:
        written = 0
        try:
            while written < len(data):
                written += os.pwrite(self._file, data[written:], place + written)
        except OSError as error:
            raise SetupError(f"there is no room for the weights: {error}") from error
        return written

    def _restore(self, form: list[Any], record: Tensor, start: int) -> Any:
        match form:
            case ["tensor", place, shape, dtype_form]:
                dtype = self._restore(dtype_form, record, start)
                if place >= start:
                    size = torch.Size(shape).numel() * dtype.itemsize
                    self._tensors[place] = record.narrow(0, place - start, size)
                return self._tensors[place].view(dtype).view(shape)
            case ["dtype", name]:
                return getattr(torch, name)
            case ["plain", value]:
                return value
        parts = tuple(self._restore(each, record, start) for each in form[1:])
        return parts if form[0] == "tuple" else _CLASSES[form[0]](*parts)


def _map(file: int, start: int, end: int) -> Tensor:
    """Bytes of a file, for as long as the process lives. `mmap.mmap` would keep a descriptor."""
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_ssize_t
    size, access = ctypes.c_size_t(end - start), mmap.PROT_READ | mmap.PROT_WRITE
    address = call(None, size, access, mmap.MAP_PRIVATE, file, ctypes.c_int64(start))
    if address == -1:
        raise SetupError(f"cannot map the weights: {os.strerror(ctypes.get_errno())}")
    return torch.frombuffer((ctypes.c_char * size.value).from_address(address), dtype=torch.uint8)
