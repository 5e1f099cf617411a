"""The weight stores of a holder and of its workers.

The holder writes a manifest file with the CUDA IPC handle of each weight. Workers wait for that
file, and map each weight where they would otherwise have loaded it.
"""

import fcntl
import functools
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, cast

import msgspec
import psutil
import torch
from torch import Tensor

from baton.kernels.linear.mxfp4 import Mxfp4
from baton.kernels.linear.packed import MOST_SPLIT_TILES, ExpertsWeight, Packed
from baton.kernels.linear.w8a8 import W8A8
from baton.kv_transfer.cuda_driver import DriverError, Mapping, export
from baton.models.loading.store import Weights, WeightStore
from baton.proto.errors import SetupError
from baton.services.common.shared_weights.file_store import FileStore
from baton.services.common.shared_weights.locks import lock
from baton.services.common.shared_weights.setup import (
    CANNOT_SHARE,
    FILE_VARIABLE,
    LOAD_SECONDS,
    OFFER_VARIABLE,
)

_LOCK_SECONDS = 120  # for other workers to stop reading the weights, or to write them
_HALF_WRITTEN = b"?"

_log = logging.getLogger(__name__)


class _Dense(msgspec.Struct, tag=True):
    """Where a tensor lies in the holder's memory."""

    handle: bytes
    offset: int
    shape: tuple[int, ...]
    dtype: str


class _Packed(msgspec.Struct, tag=True):
    words: _Dense
    scales: _Dense
    order: _Dense | None
    kind: str
    shape: tuple[int, int, int]


class _W8A8(msgspec.Struct, tag=True):
    codes: _Dense
    scales: _Dense


class _Mxfp4(msgspec.Struct, tag=True):
    tensors: tuple[_Dense, _Dense, _Dense]
    shape: tuple[int, int, int]


_Form = _Dense | _Packed | _W8A8 | _Mxfp4


class _Offer(msgspec.Struct):
    pid: int
    identity: str
    bytes_each: int  # the holder's memory, divided among its workers
    weights: dict[str, list[_Form]]


class HolderStore(WeightStore):
    """The holder's store: it loads each weight, and keeps it allocated for workers to map."""

    def __init__(self) -> None:
        self._kept: list[Sequence[ExpertsWeight]] = []
        self._described: dict[str, list[_Form]] = {}

    def open(self, identity: str) -> None:
        self._identity = identity

    def get(self, name: str, make: Callable[[], Weights]) -> Weights:
        assert name not in self._described, name
        self._kept.append(weights := make())
        try:  # export now, so that a host without IPC fails before it loads the whole model
            self._described[name] = [_describe(weight) for weight in weights]
        except DriverError as error:
            _give_up(error)
        return weights

    def publish(self, path: Path, bytes_each: int) -> None:
        """Writes the manifest, atomically."""
        offer = _Offer(os.getpid(), self._identity, bytes_each, self._described)
        partial = path.with_suffix(".partial")
        partial.write_bytes(msgspec.msgpack.encode(offer))
        partial.replace(path)


class MappedStore(WeightStore):
    """A worker's store: it maps the holder's weights, and loads none itself.

    A file beside the manifest names the update that the memory holds, and is empty before any. A
    worker has a shared lock on that file while it may run steps, and an exclusive one to write.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mapping = functools.cache(Mapping)  # torch puts several tensors in one allocation

    def open(self, identity: str) -> None:
        self._offer = _await_offer(self._path)
        if self._offer.identity != identity:
            raise SetupError("the checkpoint has changed since it was loaded: restart `baton up`")
        self.borrowed_bytes = self._offer.bytes_each
        path = self._path.with_suffix(f".{self._offer.pid}")
        self.shares = f"{socket.gethostname()}:{path}"
        self._contents = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._lock(fcntl.LOCK_SH)

    def stop_reading(self) -> None:
        fcntl.flock(self._contents, fcntl.LOCK_UN)

    @contextmanager
    def overwriting(self, identity: str) -> Iterator[bool]:
        self._lock(fcntl.LOCK_EX)
        try:
            if is_needed := self._held() != identity.encode():
                self._note(_HALF_WRITTEN)
            yield is_needed
            self._note(identity.encode())
        finally:
            self.stop_reading()

    def resume_reading(self, identity: str) -> bool:
        self._lock(fcntl.LOCK_SH)
        if held := self._held():
            return held == identity.encode()
        return self._offer.identity.startswith(f"{identity} ")

    def _held(self) -> bytes:
        return os.pread(self._contents, 4096, 0)

    def _note(self, contents: bytes) -> None:
        os.pwrite(self._contents, contents, 0)
        os.ftruncate(self._contents, len(contents))

    def _lock(self, kind: int) -> None:
        complaint = "another worker is still using the shared weights"
        lock(self._contents, kind, _LOCK_SECONDS, complaint)

    def get(self, name: str, make: Callable[[], Weights]) -> Weights:
        try:
            return cast(Weights, [self._weight(each) for each in self._offer.weights[name]])
        except DriverError as error:
            _give_up(error)

    def _weight(self, form: _Form) -> ExpertsWeight:
        if isinstance(form, _Dense):
            return self._tensor(form)
        if isinstance(form, _W8A8):
            return W8A8(self._tensor(form.codes), self._tensor(form.scales))
        if isinstance(form, _Mxfp4):
            words, scales, gains = map(self._tensor, form.tensors)
            return Mxfp4(words, scales, gains, form.shape)
        words, scales = self._tensor(form.words), self._tensor(form.scales)
        order = self._tensor(form.order) if form.order else None
        # The matmul kernel writes counters into this tensor, so each worker needs its own.
        arrivals = words.new_zeros(MOST_SPLIT_TILES)
        return Packed(words, scales, order, arrivals, form.kind, form.shape)

    def _tensor(self, form: _Dense) -> Tensor:
        dtype = getattr(torch, form.dtype)
        return self._mapping(form.handle).tensor(form.offset, form.shape, dtype)


def worker_store() -> WeightStore:
    """The store for this worker: shared weights if the launcher named any, or its own."""
    if file := os.environ.get(FILE_VARIABLE):
        return FileStore(file)
    path = os.environ.get(OFFER_VARIABLE)
    return MappedStore(Path(path)) if path else WeightStore()


def _describe(weight: ExpertsWeight) -> _Form:
    if isinstance(weight, Tensor):
        return _dense(weight)
    if isinstance(weight, W8A8):
        return _W8A8(_dense(weight.codes), _dense(weight.scales))
    if isinstance(weight, Mxfp4):
        tensors = _dense(weight.words), _dense(weight.scales), _dense(weight.gains)
        return _Mxfp4(tensors, weight.shape)
    assert isinstance(weight, Packed)
    order = None if weight.order is None else _dense(weight.order)
    return _Packed(_dense(weight.words), _dense(weight.scales), order, weight.kind, weight.shape)


def _dense(tensor: Tensor) -> _Dense:
    handle, offset = export(tensor)
    assert tensor.is_contiguous()
    return _Dense(handle, offset, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def _await_offer(path: Path) -> _Offer:
    deadline = time.monotonic() + LOAD_SECONDS
    while time.monotonic() < deadline:
        if path.exists():
            offer = msgspec.msgpack.decode(path.read_bytes(), type=_Offer)
            if psutil.pid_exists(offer.pid):  # else the file is stale, and a new holder is loading
                return offer
        time.sleep(0.05)
    raise SetupError(f"the shared weights were not loaded after {LOAD_SECONDS} s")


def _give_up(error: DriverError) -> NoReturn:
    """Exits with `CANNOT_SHARE`, so that the launcher restarts the workers with private weights.

    A worker cannot fall back by itself, since its share of memory has no room for them.
    """
    _log.warning("the weights cannot be shared: %s", error)
    sys.exit(CANNOT_SHARE)
