"""GPTQ: 4 or 8 bits. Words of codes run along the inputs, and of zero points along the outputs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from baton.models.quantization.config_keys import ConfigKeys
from baton.models.quantization.method import LinearMethod
from baton.models.quantization.scheme import Scheme

if TYPE_CHECKING:
    from baton.kernels.linear.quantized import Quantized
    from baton.models.quantization.stored import StoredLinear


@dataclass(frozen=True)
class Gptq(LinearMethod):
    zeros_minus_one: bool = True  # as the first format stores them; gptq_v2 does not

    @classmethod
    def from_config(cls, keys: ConfigKeys) -> Self:
        check_gptqmodel_keys(keys, "gptq")
        newer = keys.one_of("format", "gptq", "gptq_v2")
        layout = keys.one_of("checkpoint_format", newer, *{"gptq", "gptq_v2"} - {newer})
        kind, act_order = f"int{keys.one_of('bits', 4, 8)}", bool(keys.take("desc_act"))
        scheme = Scheme(kind, 1, keys.group_size(128), act_order)
        return cls((scheme,), zeros_minus_one=layout == "gptq")

    def unpack(self, module: "StoredLinear") -> "Quantized":
        (scheme,), outputs = self.schemes, module.outputs
        bits, groups = scheme.bits, module.grid(scheme)[1]
        codes = module.fields(module.words("qweight", module.inputs * bits // 32, outputs).T, bits)
        words = module.words("qzeros", groups, outputs * bits // 32)
        if self.zeros_minus_one:  # whole words: a zero point of 0 has borrowed from its neighbour
            words += 0x11111111 if bits == 4 else 0x01010101
        scales, zeros = module.read("scales", groups, outputs).T, module.fields(words, bits).T
        return module.matrix(codes, scales, zeros, module.groups("g_idx", scheme), bits)


def check_gptqmodel_keys(keys: ConfigKeys, method: str) -> None:
    """Checks the keys that the GPTQModel library writes, for GPTQ and AWQ alike."""
    keys.one_of("method", method)
    keys.one_of("pack_dtype", "int32")
    rules = keys.take("dynamic", {})
    if not isinstance(rules, dict) or not all(rule.startswith("-:") for rule in rules):
        raise keys.refusal("dynamic", rules, ", only rules that leave modules out")
