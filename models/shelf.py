"""Where a model's matrices are kept once they have the form that the kernels read."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from baton.kernels.packed import Weight

Kept = TypeVar("Kept", bound=Sequence[Weight])


class Shelf:
    """On this one a process keeps its own. Others lend them to, or borrow them from, another."""

    borrowed_bytes = 0  # this process's part of the memory that another holds for it

    def open(self, identity: str) -> None:
        """Comes first. `identity` covers all that decides the matrices."""

    def take(self, name: str, make: Callable[[], Kept]) -> Kept:
        """`make` may never be called, so it must have no other effect. Nothing writes to these."""
        return make()
