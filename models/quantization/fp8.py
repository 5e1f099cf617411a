"""FP8, with a scale for each tensor or block. Its tensors are laid out as in compressed-tensors."""

from typing import Self

from baton.models.quantization.compressed_tensors import CompressedTensors
from baton.models.quantization.config_keys import ConfigKeys
from baton.models.quantization.scheme import Scheme


class Fp8(CompressedTensors):
    @classmethod
    def from_config(cls, keys: ConfigKeys) -> Self:
        keys.one_of("fmt", "e4m3", "float8_e4m3fn")
        keys.one_of("scale_fmt", "float", "ue8m0")
        keys.one_of("expert_dtype", "fp8")
        keys.one_of("activation_scheme", "dynamic", "static")
        rows, columns = keys.block("weight_block_size") or (0, 0)
        return cls((Scheme("float8", rows, columns, w8a8=True),))
