"""The frame format of every socket: one version byte, then MessagePack."""

from typing import Any, Generic, TypeVar, cast

import msgspec

# The version of the messages between two workers. It is part of the fingerprint, so workers of
# different versions are never paired, though one gateway can use both.
PROTOCOL_VERSION = 1
# The version of the messages between a gateway and a worker. They only gain optional fields, which
# older readers skip, so it should never need to change.
FRAME_VERSION = 1

_PREFIX = bytes([FRAME_VERSION])
_Message = TypeVar("_Message")


class BadFrameError(ValueError):
    """The frame is malformed, or is of another version."""


def encode(message: msgspec.Struct) -> bytes:
    return _PREFIX + msgspec.msgpack.encode(message)


def encoded_once(tokens: list[int]) -> list[int]:
    """Encodes a long list once, for use in several messages. The result can only be encoded."""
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
