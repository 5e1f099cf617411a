"""JSON in which a long array is an iterator, so that it is made and encoded a little at a time.

Encoding a value is one C call that keeps the GIL, and millions of log-probabilities as Python
objects take gigabytes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, starmap
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

# The type of a field that holds a list or an iterator. For the OpenAPI page it is a list.
if TYPE_CHECKING:
    LazyArray = Iterable
else:
    LazyArray = list

_Item = TypeVar("_Item")

BLOCK_BYTES = 2**20  # a longer response is encoded only as fast as the client reads it

_EAGER_ITEMS = 64
_BATCH_ITEMS = 16
_HOLE = b"\0"  # stands for an iterator; valid JSON never has this byte


def lazy_map(make: Callable[..., _Item], *columns: Sequence[Any]) -> LazyArray[_Item]:
    """Like `map`, but gives a list if that is short, which is quicker to encode."""
    items = starmap(make, zip(*columns, strict=True))
    return list(items) if len(columns[0]) <= _EAGER_ITEMS else items


def json_pieces(value: object) -> Iterator[bytes]:
    """The JSON of `value` in pieces, each of which is valid UTF-8."""
    return _pieces(value, slice(None))


def _pieces(value: object, kept: slice) -> Iterator[bytes]:
    arrays: list[Iterator[object]] = []

    def leave_hole(array: Iterator[object]) -> msgspec.Raw:
        arrays.append(array)
        return msgspec.Raw(_HOLE)

    first, *rest = msgspec.json.encode(value, enc_hook=leave_hole)[kept].split(_HOLE)
    yield first
    for array, after in zip(arrays, rest, strict=True):
        yield b"["
        separator = b""
        while batch := list(islice(array, _BATCH_ITEMS)):
            yield separator
            yield from _pieces(batch, slice(1, -1))  # without its own brackets
            separator = b","
        yield b"]" + after


def next_block(pieces: Iterator[bytes]) -> bytes:
    """Joins the next pieces into a block, which is under `BLOCK_BYTES` only if it is the last."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= BLOCK_BYTES:
            break
    return b"".join(taken)


def materialized(value: object) -> Any:
    """`value` as plain dicts and lists, with a list in place of each iterator."""
    return msgspec.to_builtins(value, enc_hook=list)
