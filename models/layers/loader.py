"""`Loader`: what a module needs to load its parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from baton.kernels.backend import Kernels
from baton.kernels.linear.quantized import Matrix
from baton.models.exchange import ExpertExchange
from baton.models.loading.sources import WeightSource
from baton.models.loading.store import Weights, WeightStore
from baton.models.lora.slots import AdapterSlots
from baton.models.parallel import Shard
from baton.models.quantization.method import LinearMethod
from baton.models.quantization.rounding import round_to
from baton.models.quantization.stored import StoredLinear


@dataclass(frozen=True)
class Loader:
    """Reads the parameters under `prefix`. `loader / "name"` goes down into a submodule."""

    weights: WeightSource
    kernels: Kernels
    shard: Shard
    fp8_kv: bool = False
    expert_parallel: bool = False
    prefix: str = ""
    transposed: bool = False  # True if matrices are stored as [inputs, outputs]
    adapters: AdapterSlots | None = None
    quantization: LinearMethod = field(default_factory=LinearMethod)
    store: WeightStore = field(default_factory=WeightStore)
    chosen_experts: list[Tensor] | None = None  # if set, each mixture appends its choices to it
    exchange: ExpertExchange | None = None  # set if replicas divide these layers' experts

    def __truediv__(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.") if name else self

    @property
    def products(self) -> Kernels:
        """The kernels that pack and multiply what `matrix` returns."""
        return self.quantization.products(self.kernels)

    @property
    def unrounded(self) -> "Loader":
        """A loader for what --quantization leaves alone."""
        return replace(self, quantization=replace(self.quantization, at_load=None))

    @property
    def float32(self) -> "Loader":
        """A loader for parameters that must not be rounded to the model's type."""
        return replace(self, weights=self.weights.as_type(torch.float32))

    def has(self, name: str) -> bool:
        return self.weights.has(self.prefix + name)

    def find(self, modules: Sequence[str], parameter: str) -> "Loader":
        """Goes down into the first of `modules` that has `parameter`, or else into the first."""
        return self / next((name for name in modules if (self / name).has(parameter)), modules[0])

    def read(
        self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0
    ) -> Tensor:
        """The indices `part` along `dim` of a parameter whose whole shape is `shape`."""
        if self.transposed and len(shape) == 2:
            return self.weights.read(self.prefix + name, shape[::-1], part, 1 - dim).T.contiguous()
        return self.weights.read(self.prefix + name, shape, part, dim)

    def rows(self, name: str, shape: tuple[int, ...], rows: Sequence[int]) -> Tensor:
        """Any rows of a parameter, in any order."""
        span = range(min(rows), max(rows) + 1)
        tensor = self.read(name, shape, span)
        return tensor if list(rows) == list(span) else tensor[torch.tensor(rows) - span.start]

    def matrix(
        self, outputs: int, inputs: int, rows: Sequence[int], columns: range | None = None
    ) -> Matrix:
        """Part of this module's weight, quantised or not: any rows, or all rows and `columns`."""
        shape, method = (outputs, inputs), self.quantization
        cut = slice(columns.start, columns.stop) if columns else slice(None)
        stored = method.read(StoredLinear(self.weights, self.prefix, *shape))
        if isinstance(stored, Tensor):
            return stored[torch.tensor(rows), cut].contiguous()
        if stored:
            return stored.part(torch.tensor(rows), cut)
        if columns and not method.at_load:
            return self.read("weight", shape, columns, dim=1)
        return self.rounded(self.rows("weight", shape, rows), cut)

    def rounded(self, rows: Tensor, columns: slice = slice(None)) -> Matrix:
        """Some columns of whole rows, after any --quantization, which needs the whole rows."""
        if scheme := self.quantization.at_load:
            return round_to(scheme, rows).part(slice(None), columns)
        return rows[:, columns].contiguous()

    def stored(self, name: str, make: Callable[[], Weights]) -> Weights:
        """Matrices from the weight store. All are made this way, so that workers can share them."""
        return self.store.get(self.prefix + name, make)
