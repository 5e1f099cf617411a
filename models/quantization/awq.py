"""AWQ: 4 bits, in words that run along the outputs."""

from typing import TYPE_CHECKING, Self

from baton.models.quantization.config_keys import ConfigKeys
from baton.models.quantization.gptq import check_gptqmodel_keys
from baton.models.quantization.method import LinearMethod
from baton.models.quantization.scheme import Scheme
from baton.proto.errors import SetupError

if TYPE_CHECKING:
    from torch import Tensor

    from baton.kernels.linear.quantized import Quantized
    from baton.models.quantization.stored import StoredLinear

_FIELD_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight outputs lies
# AutoAWQ divides the activations of Falcon, GPT-NeoX and BLOOM by these.
_ACTIVATION_SCALES = ("act.scales", "gelu_impl.scales")


class Awq(LinearMethod):
    @classmethod
    def from_config(cls, keys: ConfigKeys) -> Self:
        for key in ("version", "format", "checkpoint_format"):  # its name has changed twice
            keys.one_of(key, "gemm")
        if (backend := keys.take("backend")) == "llm-awq":  # the others only name a kernel
            raise keys.refusal("backend", backend)
        # `zero_point` is not read: symmetric checkpoints store their zero points too, all 8.
        check_gptqmodel_keys(keys, "awq")
        return cls((Scheme(f"int{keys.one_of('bits', 4)}", 1, keys.group_size(128)),))

    def unpack(self, module: "StoredLinear") -> "Quantized":
        for name in _ACTIVATION_SCALES:
            if module.weights.has(name := f"{module.prefix.rsplit('.', 2)[0]}.{name}"):
                raise SetupError(f"AWQ's scaled activations ({name}) are not supported")

        def unpacked(name: str, rows: int) -> "Tensor":
            fields = module.fields(module.words(name, rows, module.outputs // 8), 4)
            return fields.view(rows, -1, 8)[..., _FIELD_ORDER].flatten(1).T

        (scheme,) = self.schemes
        groups = module.grid(scheme)[1]
        codes, zeros = unpacked("qweight", module.inputs), unpacked("qzeros", groups)
        scales = module.read("scales", groups, module.outputs).T
        return module.matrix(codes, scales, zeros, module.groups("g_idx", scheme), scheme.bits)
