"""The weight store: where a model gets its matrices, by name, in the form that the kernels read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from baton.kernels.linear.packed import ExpertsWeight
from baton.kernels.state.cache import Allocator

Weights = TypeVar("Weights", bound=Sequence[ExpertsWeight])


class WeightStore:
    """Makes each matrix in this process. Subclasses share them with other processes."""

    borrowed_bytes = 0  # this process's share of the memory that another one holds for it
    shares = ""  # names the memory, if other workers would see a write to it
    pool_allocator: Allocator | None = None  # set if the pool of KV needs special memory too

    def open(self, identity: str) -> None:
        """Opens the store, before any `get`. `identity` covers all that decides the matrices."""

    def loaded_bytes(self) -> int:
        """How much of the host's memory the matrices take already, since others have made them."""
        return 0

    def get(self, name: str, make: Callable[[], Weights]) -> Weights:
        """The matrices `name`, read-only. `make` may not be called, so it has no other effect."""
        return make()

    def place(self, weights: Weights) -> Weights:
        """Takes in matrices that replace some which `get` has given."""
        return weights

    def stop_reading(self) -> None:
        """Lets other workers overwrite shared matrices. No step may run until `resume_reading`."""

    @contextmanager
    def overwriting(self, identity: str) -> Iterator[bool]:
        """Wraps writes to the matrices. Gives False if another worker has made them already."""
        yield True

    def resume_reading(self, identity: str) -> bool:
        """Resumes reading. False if the matrices are no longer those of checkpoint `identity`."""
        return True
