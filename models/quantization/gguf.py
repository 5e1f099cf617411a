"""GGUF: each matrix has a type of its own. `ggml_blocks` has their layouts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from baton.models.quantization.config_keys import ConfigKeys
from baton.models.quantization.ggml_types import TYPES
from baton.models.quantization.method import LinearMethod
from baton.models.quantization.scheme import Scheme

if TYPE_CHECKING:
    from baton.kernels.linear.quantized import Matrix
    from baton.models.quantization.stored import StoredLinear


@dataclass(frozen=True)
class Gguf(LinearMethod):
    mean_bits: float = 16

    mixes_types = packs_head = True
    slice_unit = 32  # an expert in MXFP4 needs whole groups

    @classmethod
    def from_config(cls, keys: ConfigKeys) -> Self:
        """Reads the config, whose key `weights` counts the layers' weights of each type."""
        counts = keys.take("weights")
        if not isinstance(counts, dict) or not counts or counts.keys() - TYPES.keys():
            raise keys.refusal("weights", counts, ": name a GGUF model by its file")
        bits = sum(TYPES[name] * count for name, count in counts.items()) / sum(counts.values())
        # Only random weights are rounded to the scheme.
        return cls((Scheme("int4" if bits < 7 else "int8", 1, 32),), mean_bits=bits)

    @property
    def stored_bits(self) -> float:
        return self.mean_bits

    def unpack(self, module: "StoredLinear") -> "Matrix":
        return module.ggml_matrix()
