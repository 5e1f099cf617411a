"""`LinearMethod`: one number format, from its config through its tensors to its product.

The launcher reads configs without torch. So this file and each format's import torch, and anything
that needs it, only for types. `StoredLinear` has the tensor operations.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

from baton.models.quantization.config_keys import ConfigKeys
from baton.models.quantization.scheme import Scheme
from baton.proto.errors import SetupError

if TYPE_CHECKING:
    from baton.kernels.backend import Kernels
    from baton.kernels.linear.quantized import Matrix
    from baton.models.quantization.stored import StoredLinear


@dataclass(frozen=True)
class LinearMethod:
    """Reads and multiplies the matrices of one format. This base class is for unquantised ones."""

    schemes: tuple[Scheme, ...] = ()  # that the stored matrices may have
    at_load: Scheme | None = None  # what the other projections are rounded to as they load
    experts_at_load: Scheme | None = None  # replaces `at_load` for routed experts

    experts_only: ClassVar[bool] = False  # True if no other matrix is stored quantised
    # True if projections of one input often differ in type. A GPU then holds all in the widest.
    mixes_types: ClassVar[bool] = False
    packs_head: ClassVar[bool] = False  # True if an untied LM head stays quantised on a GPU too
    slice_unit: ClassVar[int] = 1  # a rank's slice of an expert has a multiple of so many columns

    @classmethod
    def from_config(cls, keys: ConfigKeys) -> Self:
        """Reads `quantization_config`, and refuses by name whatever the method cannot follow."""
        return cls()

    def read(self, module: "StoredLinear") -> "Matrix | None":
        """The module's whole matrix, or None if it is stored unquantised.

        Its tensors tell which, not the config. The caller slices the result, so a rank's part
        need not respect a word or a group.
        """
        if (marker := module.marker()) and not self.schemes:
            raise SetupError(
                f"there is {module.prefix}{marker}, but config.json does not say how to read it"
            )
        return self.unpack(module) if marker else None

    def unpack(self, module: "StoredLinear") -> "Matrix":
        """The matrix of a module that is stored quantised. A type with no product is expanded."""
        raise NotImplementedError

    def products(self, kernels: "Kernels") -> "Kernels":
        """The kernels that pack and multiply the layers' matrices. It is asked only at load.

        The device's own take any `Quantized`. A format with other arithmetic replaces
        `pack_weight`, `linear`, `gated_linear`, `pack_experts` and `mix_experts`.
        """
        return kernels

    @property
    def stored_bits(self) -> float:
        """About what a weight that is stored quantised takes on a GPU."""
        return max(scheme.stored_bits for scheme in self.schemes)

    @property
    def has_w8a8(self) -> bool:
        return any(scheme.w8a8 for scheme in (*self.schemes, self.at_load) if scheme)

    def weights_only(self) -> Self:
        """A copy of this method that does not quantise activations."""
        schemes = tuple(scheme._replace(w8a8=False) for scheme in self.schemes)
        at_load = self.at_load and self.at_load._replace(w8a8=False)
        return replace(self, schemes=schemes, at_load=at_load)
