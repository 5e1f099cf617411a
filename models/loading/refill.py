"""Puts new weights into a model's own tensors, so that its CUDA graphs stay valid.

The model is built a second time, by the code that first loaded it. A `RefillStore` copies each
matrix into the old one as soon as it is made, so there is never a second copy of them all. `refill`
then copies the small tensors, which it finds by walking both models side by side.
"""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, cast

from torch import Tensor

from baton.models.layers.loader import Loader
from baton.models.loading.sources import WeightSource
from baton.models.loading.store import Weights, WeightStore
from baton.proto.errors import SetupError

# These hold no weights of the model. A source's tensors may be mapped from the user's files.
_OPAQUE = (type, ModuleType, logging.Logger, Loader, WeightSource, WeightStore, str, bytes)
_MISSING = object()


class RecordingStore(WeightStore):
    """Remembers what another store gives."""

    def __init__(self, store: WeightStore, made: dict[str, Sequence[Any]]) -> None:
        self._store, self._made = store, made

    def get(self, name: str, make: Callable[[], Weights]) -> Weights:
        self._made[name] = weights = self._store.get(name, make)
        return weights


class RefillStore(WeightStore):
    """Gives the matrices `made` in place of new ones, after checking that the new ones fit them."""

    def __init__(self, made: Mapping[str, Sequence[Any]], home: WeightStore, writes: bool) -> None:
        self._made, self._home, self._writes = made, home, writes
        memories = {name: _memories(each) for name, each in made.items()}
        users = Counter(memory for each in memories.values() for memory in each)
        # Tied matrices, such as an embedding and a head, have the same key here.
        self._ties = {
            name: min(tied)
            for name, each in memories.items()
            if (tied := [memory for memory in each if users[memory] > 1])
        }
        self._first_of_tie: dict[int, Sequence[Any]] = {}

    def get(self, name: str, make: Callable[[], Weights]) -> Weights:
        if name not in self._made:
            raise SetupError(f"{name} is not among the weights that this worker has loaded")
        old, new, tie = cast(Weights, self._made[name]), make(), self._ties.get(name)
        if tie in self._first_of_tie and not _memories(new) & _memories(self._first_of_tie[tie]):
            raise SetupError(
                f"the model's {name} is tied to another matrix, and the new one is not"
            )
        try:
            pairs = list(_pairs(old, new, name, exact=True))
        except SetupError:
            if not self._can_replace(old, new):
                raise
            if self._writes:
                _replace(old, self._home.place(new))
        else:
            _copy(pairs if self._writes else [])
        if tie is None:
            return old
        # A model ties two matrices if they are equal, so a check must show it the new values.
        self._first_of_tie.setdefault(tie, given := old if self._writes else new)
        return given

    def _can_replace(self, old: Sequence[Any], new: Sequence[Any]) -> bool:
        """True if the new matrices may replace the old, and need not be copied into them.

        A CPU has no graphs, and the form in which it keeps a matrix depends on the values.
        """
        on_cpu = all(each.is_cpu for each in tensors_of(old)) and not self._home.shares
        are_alike = list(map(type, old)) == list(map(type, new))
        return on_cpu and are_alike and not any(isinstance(each, tuple) for each in old)


def refill(old: object, new: object, writes: bool) -> None:
    """Copies each tensor of `new` into the one at the same place in `old`, or only checks them."""
    pairs = list(_pairs(old, new, "the model", exact=False))
    _copy(pairs if writes else [])


def tensors_of(value: object) -> Iterator[Tensor]:
    """The tensors of a matrix in any format, or of several."""
    if isinstance(value, Tensor):
        yield value
    else:
        for part in _parts(value).values():
            yield from tensors_of(part)


def _pairs(old: object, new: object, root: str, exact: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """The tensors at the same places. Raises SetupError where `new` cannot stand in for `old`.

    Unless `exact`, `old` may have more, such as adapters' slots, and another floating-point type.
    """
    stack, seen = [(old, new, root)], set[tuple[int, int]]()
    while stack:
        old, new, path = stack.pop()
        if isinstance(new, Tensor):
            if new.is_meta:
                continue
            if not (isinstance(old, Tensor) and _fits(old, new, exact)):
                raise SetupError(f"{path} would be {_form(new)}, and it is {_form(old)}")
            yield old, new
        elif old is new or (id(old), id(new)) in seen:
            continue
        elif isinstance(new, float) or (exact and isinstance(new, int | str | None)):
            if old != new:  # a kernel's argument, which the graphs have recorded
                raise SetupError(f"{path} would be {new}, and it is {_form(old)}")
        elif parts := _parts(new):
            seen.add((id(old), id(new)))
            own = _parts(old)
            if exact and own.keys() != parts.keys():
                raise SetupError(f"{path} would have other parts than it has")
            stack += [
                (own.get(key, _MISSING), part, f"{path}.{key}") for key, part in parts.items()
            ]


def _parts(value: object) -> Mapping[Any, object]:
    match value:
        case _ if isinstance(value, _OPAQUE):
            return {}
        case dict():
            return value
        case list() | tuple():
            return dict(enumerate(value))
        case functools.partial():
            return {"function": value.func, **dict(enumerate(value.args)), **value.keywords}
        case MethodType():
            return {"self": value.__self__}
        case FunctionType():
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            return {name: _content(cell) for name, cell in cells}
    slots = getattr(type(value), "__slots__", ())
    return getattr(value, "__dict__", None) or {name: getattr(value, name, None) for name in slots}


def _content(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that was never set
        return None


def _fits(old: Tensor, new: Tensor, exact: bool) -> bool:
    # On a GPU, a router's matrix is kept in 16 bits if that loses nothing. New values are rounded.
    may_round = (old.is_cuda or not exact) and min(old.itemsize, new.itemsize) > 1
    are_floats = may_round and old.is_floating_point() and new.is_floating_point()
    return old.shape == new.shape and (old.dtype == new.dtype or are_floats)


def _form(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{list(value.shape)} in {str(value.dtype).removeprefix('torch.')}"
    return "absent" if value is _MISSING or value is None else str(value)[:100]


def _memory(tensor: Tensor) -> int:
    """An id of a tensor's storage, which is equal for all views of it."""
    if not tensor.numel():
        return id(tensor)
    return tensor.untyped_storage().data_ptr()


def _memories(weights: Sequence[Any]) -> set[int]:
    return set(map(_memory, tensors_of(weights)))


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    for old, new in pairs:
        if _memory(old) != _memory(new):
            old.detach().copy_(new)


def _replace(old: Sequence[Any], new: Sequence[Any]) -> None:
    """Gives each old matrix the new one's contents. The layers hold the old objects."""
    for own, other in zip(old, new, strict=True):
        if isinstance(own, Tensor):
            own.data = other
        else:
            vars(own).update(vars(other))
