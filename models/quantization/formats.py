"""Maps a config's `quant_method` to its linear method. It needs no torch."""

from dataclasses import replace
from typing import Any

from baton.models.quantization.awq import Awq
from baton.models.quantization.bitsandbytes import BitsAndBytes
from baton.models.quantization.compressed_tensors import CompressedTensors
from baton.models.quantization.config_keys import ConfigKeys
from baton.models.quantization.fp8 import Fp8
from baton.models.quantization.gguf import Gguf
from baton.models.quantization.gptq import Gptq
from baton.models.quantization.method import LinearMethod
from baton.models.quantization.modelopt import ModelOpt
from baton.models.quantization.mxfp4 import Mxfp4Method
from baton.models.quantization.quark import Quark
from baton.models.quantization.scheme import AT_LOAD

METHODS: dict[str, type[LinearMethod]] = {
    "awq": Awq,
    "gptq": Gptq,
    "fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "mxfp4": Mxfp4Method,
    "gguf": Gguf,
    "bitsandbytes": BitsAndBytes,
    "modelopt": ModelOpt,
    "quark": Quark,
}


def read_quantization(
    raw: dict[str, Any], at_load: str | None = None, dummy: bool = False
) -> LinearMethod:
    """The linear method of a checkpoint.

    `raw` is all of config.json, and `at_load` is --quantization. With `dummy`, random weights are
    rounded to the scheme that the config names.
    """
    rounding = AT_LOAD[at_load] if at_load else None
    where = "quantization_config" if raw.get("quantization_config") else "compression_config"
    if not raw.get(where):
        if isinstance(text := raw.get("text_config"), dict):  # where Kimi K2.5 has it
            return read_quantization(text, at_load, dummy)
        return LinearMethod(at_load=rounding)
    keys = ConfigKeys(raw[where], where)
    keys.rename(quant_library="quant_method")
    name = str(keys.take("quant_method"))
    if (name := "modelopt" if name.startswith("modelopt_") else name) not in METHODS:
        raise keys.refusal("quant_method", name, f", only {', '.join(METHODS)}")
    if name == at_load == "bitsandbytes":  # what such a checkpoint leaves out, it does on purpose
        rounding = None
    keys.rename(w_bit="bits", wbits="bits", q_group_size="group_size")
    method = METHODS[name].from_config(keys)
    keys.refuse_unread_features()
    if dummy and method.experts_only:
        return replace(method, at_load=rounding, experts_at_load=method.schemes[0])
    return replace(method, at_load=method.schemes[0] if dummy and method.schemes else rounding)
