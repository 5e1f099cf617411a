"""The weight store: where a model gets its matrices, by name, in the form that the kernels read."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from baton.kernels.linear.packed import ExpertsWeight

Weights = TypeVar("Weights", bound=Sequence[ExpertsWeight])


class WeightStore:
    """Makes each matrix in this process. Subclasses share them with other processes."""

    borrowed_bytes = 0  # this process's share of the memory that another one holds for it

    def open(self, identity: str) -> None:
        """Called before any `get`. `identity` covers everything that decides the matrices."""

    def get(self, name: str, make: Callable[[], Weights]) -> Weights:
        """The matrices `name`, read-only. `make` may not be called, so it has no other effect."""
        return make()
