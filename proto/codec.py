"""The frame format of every socket: one version byte, then MessagePack."""

from typing import Any, Generic, TypeVar, cast

import msgspec

# Of all that passes between two workers. It is part of their fingerprint, so workers that differ
# in it are never paired, and a gateway serves with both.
PROTOCOL_VERSION = 1
# Of all that passes between a gateway and a worker. Those messages only ever gain optional fields,
# which older readers skip, so this stays as it is.
FRAME_VERSION = 1

_PREFIX = bytes([FRAME_VERSION])
_Message = TypeVar("_Message")


class BadFrameError(ValueError):
    """The frame is malformed, or is of another version."""


def encode(message: msgspec.Struct) -> bytes:
    return _PREFIX + msgspec.msgpack.encode(message)


def encoded_once(tokens: list[int]) -> list[int]:
    """Stands for the list in any number of messages that are only to be encoded."""
    return cast(list[int], msgspec.Raw(msgspec.msgpack.encode(tokens)))


class Decoder(Generic[_Message]):
    """Reads frames that must hold `kind`, a struct or a union of tagged structs."""

    def __init__(self, kind: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[_Message] = msgspec.msgpack.Decoder(kind)

    def decode(self, frame: bytes) -> _Message:
        if frame[:1] != _PREFIX:
            raise BadFrameError(f"not a frame of version {FRAME_VERSION}")
        try:
            return self._decoder.decode(memoryview(frame)[1:])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadFrameError(str(error)) from error
