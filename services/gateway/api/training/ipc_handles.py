"""Reads the CUDA IPC handles that vLLM's trainer side sends as a pickle, without unpickling them.

Only the opcodes of plain data are followed. Nothing is imported or called: a class or a function
becomes None, and a call becomes the tuple of its arguments.
"""

import base64
import pickletools
from collections.abc import Sequence
from typing import Any

import msgspec

from baton.proto.weights import IpcHandle, TensorInfo

_HANDLE_BYTES = 64
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "SHORT_BINUNICODE", "BINUNICODE"}
_LITERALS |= {"SHORT_BINBYTES", "BINBYTES", "NONE"}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_ITEM_BYTES = {"float64": 8, "int64": 8, "float32": 4, "int32": 4}
_ITEM_BYTES |= {"float16": 2, "bfloat16": 2, "int16": 2}  # all others have one


def read_handles(text: str, tensors: Sequence[TensorInfo]) -> tuple[dict[str, IpcHandle], ...]:
    """Each tensor's handles, by the UUID of their card. Raises ValueError."""
    try:
        listed = _plain_data(base64.b64decode(text, validate=True))
        if not isinstance(listed, list):
            raise ValueError("packed IPC transfers are not supported: send with packed=False")
        handles = [
            {card: _handle(arguments, info) for card, arguments in by_card.items()}
            for by_card, info in zip(listed, tensors, strict=True)
        ]
        checked = msgspec.msgpack.encode(handles)
        return msgspec.msgpack.decode(checked, type=tuple[dict[str, IpcHandle], ...])
    except (LookupError, TypeError, AttributeError, OverflowError, msgspec.MsgspecError) as error:
        raise ValueError("it is not a list of what torch's reduce_tensor gives") from error


def _handle(arguments: Any, info: TensorInfo) -> IpcHandle:
    """Checks and converts the arguments of torch's `rebuild_cuda_tensor` for one tensor."""
    _, (shape,), strides, first, _, _, _, handle, _, start, _, counter, counter_at, *_ = arguments
    if not all(type(each) is int for each in (first, start, counter_at)):
        raise TypeError
    expected = 1
    for size, stride in zip(reversed(info.shape), reversed(strides), strict=True):
        if shape != info.shape or (size > 1 and stride != expected):
            raise ValueError(f"{info.name} is not contiguous, or not of the shape that was given")
        expected *= size
    # torch puts a version and the kind of allocation first. "c" is one of cudaMalloc.
    if len(handle) != _HANDLE_BYTES and (len(handle), handle[1:2]) != (_HANDLE_BYTES + 2, b"c"):
        raise ValueError("CUDA IPC needs a trainer without expandable_segments")
    offset = start + first * _ITEM_BYTES.get(info.dtype, 1)
    return IpcHandle(handle[-_HANDLE_BYTES:], offset, (counter, counter_at))


def _plain_data(pickled: bytes) -> object:
    stack: list[Any] = []
    memo: list[Any] = []
    marks: list[int] = []

    def take(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    for opcode, argument, _ in pickletools.genops(pickled):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if name in _LITERALS:
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if name == "EMPTY_LIST" else {})
            case "MARK":
                marks.append(len(stack))
            case "MEMOIZE":
                memo.append(stack[-1])
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])  # type: ignore[index]
            case "TUPLE" | "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                count = _TUPLES[name] if name in _TUPLES else len(stack) - marks.pop()
                stack.append(tuple(take(count)))
            case "APPEND" | "APPENDS":
                items = take(1 if name == "APPEND" else len(stack) - marks.pop())
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = take(2 if name == "SETITEM" else len(stack) - marks.pop())
                if not all(isinstance(key, str) for key in items[::2]):
                    raise TypeError
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "STACK_GLOBAL":
                take(2)
                stack.append(None)
            case "REDUCE":
                stack.append(take(2)[1])
            case _:
                raise ValueError(f"it has the opcode {name}, which is not plain data")
    return stack.pop()
