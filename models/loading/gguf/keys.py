"""`Keys`: a GGUF file's metadata, with the type of each value checked."""

from typing import Any, TypeVar

import msgspec
import numpy as np
from gguf import dequantize

from baton.models.loading.gguf.header import Header
from baton.proto.errors import SetupError

_Value = TypeVar("_Value")
_REQUIRED: Any = object()


class Keys:
    """Reads the keys that start with `prefix` and a dot."""

    def __init__(self, header: Header, prefix: str) -> None:
        self.header, self._prefix = header, prefix

    def raw(self, name: str) -> Any:
        return self.header.metadata.get(f"{self._prefix}.{name}")

    def get(self, name: str, kind: type[_Value], default: Any = _REQUIRED) -> _Value:
        if (value := self.raw(name)) is None:
            if default is _REQUIRED:
                raise SetupError(f"{self.header.name} lacks the key {self._prefix}.{name}")
            return default  # type: ignore[no-any-return]
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise self.refusal(name, str(error)) from error

    def count(self, name: str, default: Any = _REQUIRED) -> int:
        if (value := self.get(name, int, default)) is not default and value < 1:
            raise self.refusal(name, "it must be positive")
        return value

    def require(self, name: str, *allowed: object) -> None:
        """Refuses a switch that is given, with another value than those implemented."""
        if self.raw(name) not in (None, *allowed):
            raise self.refusal(name, f"only {' or '.join(map(str, allowed))} is")

    def refusal(self, name: str, reason: str) -> SetupError:
        value = f"{self._prefix}.{name} {self.raw(name)!r:.80}"
        return SetupError(f"{value} in {self.header.name} is not supported: {reason}")

    def has_tensor(self, name: str) -> bool:
        return name in self.header.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if not self.has_tensor(name):
            raise SetupError(f"{self.header.name} lacks the tensor {name}")
        return self.header.tensors[name].shape

    def vector(self, name: str, size: int) -> list[float]:
        """A small tensor that is part of the config."""
        if (shape := self.shape(name)) != (size,):
            raise SetupError(f"{name} in {self.header.name} is {list(shape)}, not [{size}]")
        tensor = self.header.tensors[name]
        values: list[float] = dequantize(np.array(tensor.read(), np.uint8), tensor.type).tolist()
        return values
