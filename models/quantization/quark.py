"""AMD's Quark: MXFP4, NVFP4 or FP8. Its tensors are laid out as ModelOpt's."""

from typing import Any, Self

from baton.models.quantization.compressed_tensors import CompressedTensors
from baton.models.quantization.config_keys import ConfigKeys
from baton.models.quantization.scheme import MXFP4, NVFP4, Scheme


class Quark(CompressedTensors):
    @classmethod
    def from_config(cls, keys: ConfigKeys) -> Self:
        ConfigKeys(keys.take("export", {}), "export").one_of("weight_format", "real_quantized")
        for config in _as_list(keys.take("algo_config", [])):
            # The other algorithms are folded into the weights. These rotate activations too.
            algorithm = ConfigKeys(config, "algo_config")
            if algorithm.take("name") == "quarot":
                raise algorithm.refusal("name", "quarot")
            algorithm.one_of("r4", False)
            algorithm.one_of("online_r1_rotation", False)
        layers = {"global_quant_config": keys.take("global_quant_config", {})}
        for key in ("layer_quant_config", "layer_type_quant_config"):
            if not isinstance(named := keys.take(key, {}), dict):
                raise keys.refusal(key, named)
            layers |= named
        schemes = (_scheme(config, name) for name, config in layers.items())
        return cls(tuple(dict.fromkeys(filter(None, schemes))))


def _scheme(config: Any, name: str) -> Scheme | None:
    layer = ConfigKeys(config, name)
    layer.one_of("bias", None)
    if not (stages := _as_list(layer.take("weight", []))):
        return None
    first, *later = (ConfigKeys(each, f"the weight of {name}") for each in stages)
    if first.one_of("dtype", "fp4", "fp8_e4m3") == "fp8_e4m3":
        if later:
            raise later[0].refusal("a second stage's dtype", later[0].take("dtype"))
        by = first.one_of("qscheme", "per_tensor", "per_channel")
        first.one_of("ch_axis", 0, *[-1, 1] * (by == "per_tensor"))
        inputs = _as_list(layer.take("input_tensors") or {})[0]
        w8a8 = ConfigKeys(inputs, f"the input of {name}").take("dtype") == "fp8_e4m3"
        return Scheme("float8", int(by == "per_channel"), 0, w8a8=w8a8)
    first.one_of("qscheme", "per_group")
    first.one_of("ch_axis", -1, 1)
    if later:  # which quantises the first stage's scales
        later[0].one_of("dtype", "fp8_e4m3")
    else:
        first.one_of("scale_format", "e8m0")
    scheme = NVFP4 if later else MXFP4
    first.one_of("group_size", scheme.columns)
    return scheme


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
