"""GGUF: each matrix has a type of its own. `ggml_blocks` has their layouts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from baton.models.quantization.config_keys import ConfigKeys
from baton.models.quantization.method import LinearMethod
from baton.models.quantization.scheme import Scheme

if TYPE_CHECKING:
    from baton.kernels.linear.quantized import Matrix
    from baton.models.quantization.stored import StoredLinear

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_EXPANDED = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 NVFP4"
# By type, the bits that a weight takes on a GPU. 16 or 32 weights share 32 bits of scale.
WIDENED = {"Q2_K": 6, "Q3_K": 6, "IQ4_NL": 9, "IQ4_XS": 9} | dict.fromkeys(_EXPANDED.split(), 16)
TYPES: dict[str, float] = {
    **dict.fromkeys(FLOATS, 16),
    **dict.fromkeys(("Q4_0", "Q4_1", "Q4_K"), 5),
    **dict.fromkeys(("Q5_0", "Q5_1", "Q5_K"), 6),
    "Q6_K": 8,
    "Q8_0": 9,
    "MXFP4": 4.25,
    **WIDENED,
}


@dataclass(frozen=True)
class Gguf(LinearMethod):
    mean_bits: float = 16

    mixes_types = packs_head = True
    slice_unit = 32  # an expert in MXFP4 needs whole groups

    @classmethod
    def from_config(cls, keys: ConfigKeys) -> Self:
        """`weights` counts the layers' weights of each type."""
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
