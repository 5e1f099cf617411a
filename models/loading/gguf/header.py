"""Reads the metadata and the table of tensors at the start of a GGUF file.

The `gguf` package's own reader makes an array for each string, which takes many seconds for a
vocabulary. It also needs the whole file on this host.
"""

import math
import os
import struct
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from baton.models.quantization.ggml_types import TYPES
from baton.proto.errors import SetupError

_MOST_HEADER_BYTES = 2**27  # the largest vocabularies take about 16 MiB
_CHUNK_BYTES = 2**22
_MOST_DIMENSIONS = 4
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by type: struct's code


class File(Protocol):
    name: str
    size: int

    def read(self, offset: int, count: int) -> bytearray: ...


class LocalFile:
    """A GGUF file on disk. It stays open, so that a file which replaces it is not mixed in."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from error
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def read(self, offset: int, count: int) -> bytearray:
        data, done = bytearray(count), 0
        while done < count:
            if not (got := os.preadv(self._descriptor, [memoryview(data)[done:]], offset + done)):
                raise SetupError(f"{self.name} was cut short while it was being read")
            done += got
        return data


@dataclass(frozen=True)
class StoredTensor:
    file: File
    offset: int
    shape: tuple[int, ...]  # as in torch, which reverses the file's order
    type: GGMLQuantizationType

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.weights // weights * size

    def rows(self, start: int, stop: int) -> "StoredTensor":
        """A range along the first dimension."""
        offset = self.offset + self.size // self.shape[0] * start
        return replace(self, offset=offset, shape=(stop - start, *self.shape[1:]))

    def read(self) -> bytearray:
        return self.file.read(self.offset, self.size)


@dataclass(frozen=True)
class Header:
    name: str
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(parts: Sequence[File]) -> Header:
    """Reads the header of a model in one file, or in several that `llama-gguf-split` wrote."""
    headers = [_read_part(file) for file in parts]
    metadata = headers[0].metadata
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise SetupError(
            f"{parts[0].name} is one of {count} parts: name them NAME-00001-of-NNNNN.gguf and so on"
        )
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    numbers = [header.metadata.get("split.no", 0) for header in headers]
    is_whole = metadata.get("split.tensors.count", len(tensors)) == len(tensors)
    if numbers != list(range(len(parts))) or not is_whole:
        raise SetupError(f"the parts of {parts[0].name} do not belong together")
    return Header(parts[0].name, metadata, tensors)


class _Cursor:
    def __init__(self, file: File) -> None:
        self._file, self._data, self.at = file, bytearray(), 0

    def damaged(self, cause: str) -> SetupError:
        return SetupError(f"{self._file.name} is damaged: {cause}")

    def expect(self, count: int) -> None:
        """Makes sure that the next `count` bytes exist, and reads them ahead."""
        if (end := self.at + count) > _MOST_HEADER_BYTES:
            raise self.damaged(f"its header claims more than {_MOST_HEADER_BYTES >> 20} MiB")
        if end > (size := self._file.size):
            raise SetupError(f"{self._file.name} is truncated: it ends within its header")
        if end > (have := len(self._data)):
            self._data += self._file.read(have, min(end + _CHUNK_BYTES, size) - have)

    def take(self, count: int) -> bytearray:
        if self.at + count > len(self._data):
            self.expect(count)
        self.at += count
        return self._data[self.at - count : self.at]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def numbers(self, code: str, count: int) -> list[Any]:
        data = self.take(struct.calcsize(code) * count)
        return list(struct.unpack(f"<{count}{code}", data))

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self) -> Any:
        is_array = (kind := self.integer(4)) == _ARRAY
        kind, count = (self.integer(4), self.integer(8)) if is_array else (kind, 1)
        if kind == _STRING:
            self.expect(8 * count)
            values: list[Any] = [self.string() for _ in range(count)]
        elif kind in _NUMBERS:
            values = self.numbers(_NUMBERS[kind], count)
        else:
            raise self.damaged(f"its metadata has a value of type {kind}")
        if is_array:
            return values
        # The shortest decimal that gives the same float32: 1e-05, not 9.999999747378752e-06.
        return float(str(np.float32(values[0]))) if _NUMBERS.get(kind) == "f" else values[0]


def _read_part(file: File) -> Header:
    cursor = _Cursor(file)
    if file.size < 4 or cursor.take(4) != b"GGUF":
        raise SetupError(f"{file.name} is not a GGUF file. Name any other model by its folder")
    if (version := cursor.integer(4)) not in (2, 3):
        form = f"version {version}" if version & 0xFFFF else "big-endian"
        raise SetupError(f"{file.name} is {form} GGUF, and Baton reads little-endian 2 and 3")
    tensor_count, key_count = cursor.numbers("Q", 2)
    cursor.expect(24 * tensor_count + 13 * key_count)  # the least that each takes
    metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
    tensors = dict(_read_entry(cursor, file) for _ in range(tensor_count))
    if type(alignment := metadata.get("general.alignment", 32)) is not int or alignment < 1:
        raise cursor.damaged("general.alignment is not a positive integer")
    start = cursor.at + -cursor.at % alignment
    tensors = {name: replace(each, offset=start + each.offset) for name, each in tensors.items()}
    if (needed := max((t.offset + t.size for t in tensors.values()), default=0)) > file.size:
        raise SetupError(
            f"{file.name} is truncated: it has {file.size:,} of {needed:,} bytes. Download it again"
        )
    return Header(file.name, metadata, tensors)


def _read_entry(cursor: _Cursor, file: File) -> tuple[str, StoredTensor]:
    name = cursor.string()
    if not 0 < (dimensions := cursor.integer(4)) <= _MOST_DIMENSIONS:
        raise cursor.damaged(f"{name!r:.80} has {dimensions} dimensions")
    shape, number = tuple(reversed(cursor.numbers("Q", dimensions))), cursor.integer(4)
    kind = next((each for each in GGMLQuantizationType if each == number), None)
    if kind is None or kind.name not in TYPES:
        raise SetupError(
            f"{name!r:.80} in {file.name} has the tensor type {kind.name if kind else number}, "
            f"which is not supported, only {', '.join(TYPES)}"
        )
    if not all(shape) or shape[-1] % GGML_QUANT_SIZES[kind][0]:
        raise cursor.damaged(
            f"{name!r:.80} is {list(shape)}, which is not whole {kind.name} blocks"
        )
    return name, StoredTensor(file, cursor.integer(8), shape, kind)
