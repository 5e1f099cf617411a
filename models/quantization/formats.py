"""Maps a config's `quant_method` to its linear method. It needs no torch."""

from dataclasses import replace
from typing import Any

from baton.models.quantization.awq import Awq
from baton.models.quantization.compressed_tensors import CompressedTensors
from baton.models.quantization.config_keys import ConfigKeys
from baton.models.quantization.fp8 import Fp8
from baton.models.quantization.gguf import Gguf
from baton.models.quantization.gptq import Gptq
from baton.models.quantization.method import LinearMethod
from baton.models.quantization.mxfp4 import Mxfp4Method
from baton.models.quantization.scheme import Scheme

METHODS: dict[str, type[LinearMethod]] = {
    "awq": Awq,
    "gptq": Gptq,
    "fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "mxfp4": Mxfp4Method,
    "gguf": Gguf,
}


def read_quantization(
    raw: dict[str, Any], at_load: str | None = None, dummy: bool = False
) -> LinearMethod:
    """`raw` is all of config.json, and `at_load` is --quantization.

    With `dummy`, random weights are rounded to the scheme that the config names.
    """
    rounding = Scheme("float8", 1, 0, w8a8=True) if at_load else None
    where = "quantization_config" if raw.get("quantization_config") else "compression_config"
    if not raw.get(where):
        if isinstance(text := raw.get("text_config"), dict):  # where Kimi K2.5 has it
            return read_quantization(text, at_load, dummy)
        return LinearMethod(at_load=rounding)
    keys = ConfigKeys(raw[where], where)
    if (name := str(keys.take("quant_method"))) not in METHODS:
        raise keys.refusal("quant_method", name, f", only {', '.join(METHODS)}")
    keys.rename(w_bit="bits", wbits="bits", q_group_size="group_size")
    method = METHODS[name].from_config(keys)
    keys.refuse_unread_features()
    if dummy and method.experts_only:
        return replace(method, at_load=rounding, experts_at_load=method.schemes[0])
    return replace(method, at_load=method.schemes[0] if dummy and method.schemes else rounding)
