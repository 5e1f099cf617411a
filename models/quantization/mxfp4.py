"""MXFP4, as gpt-oss is published: only experts have it, in STACKED_blocks and STACKED_scales."""

from typing import TYPE_CHECKING, Self

from baton.models.quantization.config_keys import ConfigKeys
from baton.models.quantization.method import LinearMethod
from baton.models.quantization.scheme import Scheme

if TYPE_CHECKING:
    from baton.kernels.linear.quantized import Quantized
    from baton.models.quantization.stored import StoredLinear


class Mxfp4Method(LinearMethod):
    experts_only = True
    slice_unit = 32

    @classmethod
    def from_config(cls, keys: ConfigKeys) -> Self:
        return cls((Scheme("mxfp4", 1, cls.slice_unit),))

    def unpack(self, module: "StoredLinear") -> "Quantized":
        return module.mxfp4_matrix("weight_blocks", "weight_scales")
