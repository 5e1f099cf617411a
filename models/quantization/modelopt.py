"""NVIDIA's ModelOpt: FP8, NVFP4 or MXFP4, in tensors much like those of compressed-tensors."""

from typing import Self

from baton.models.quantization.compressed_tensors import CompressedTensors
from baton.models.quantization.config_keys import ConfigKeys
from baton.models.quantization.scheme import MXFP4, NVFP4, Scheme

_ALGORITHMS = {
    "fp8": Scheme("float8", 0, 0, w8a8=True),
    "fp8_per_channel_per_token": Scheme("float8", 1, 0, w8a8=True),
    "fp8_pb_wo": Scheme("float8", 128, 128),
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4"), NVFP4),
    "w4a8_nvfp4_fp8": NVFP4._replace(columns=32),
    **dict.fromkeys(("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"), MXFP4),
}


class ModelOpt(CompressedTensors):
    @classmethod
    def from_config(cls, keys: ConfigKeys) -> Self:
        if nested := keys.take("quantization"):  # as in hf_quant_config.json
            keys = ConfigKeys(nested, "quantization")
        layers = keys.take("quantized_layers")
        if (algorithm := keys.take("quant_algo")) is None:  # an EAGLE head, or only KV has scales
            return cls()
        if algorithm != "mixed_precision":
            return cls((_scheme(keys, algorithm),))
        if not layers or not isinstance(layers, dict):
            raise keys.refusal("quantized_layers", layers)
        each = [ConfigKeys(config, name) for name, config in layers.items()]
        return cls(tuple(dict.fromkeys(_scheme(own, own.take("quant_algo")) for own in each)))


def _scheme(keys: ConfigKeys, algorithm: object) -> Scheme:
    if not (scheme := _ALGORITHMS.get(str(algorithm))):
        raise keys.refusal("quant_algo", algorithm, f", only {', '.join(_ALGORITHMS)}")
    return scheme
