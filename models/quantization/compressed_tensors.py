"""compressed-tensors: INT4, INT8, FP8, NVFP4 or MXFP4, with a scheme for each group of modules."""

from dataclasses import replace
from typing import TYPE_CHECKING, Self

from baton.models.quantization.config_keys import ConfigKeys
from baton.models.quantization.method import LinearMethod
from baton.models.quantization.scheme import MXFP4, NVFP4, Scheme
from baton.proto.errors import SetupError

if TYPE_CHECKING:
    from baton.kernels.linear.quantized import Quantized
    from baton.models.quantization.stored import StoredLinear

_FP4_FORMATS = {"nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4}
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", *_FP4_FORMATS)
# Tensors of a module that change its product: a factor for each input, a correction, a rotation.
_CORRECTIONS = ("pre_quant_scale", "svdquant_lora_a", "input_rotation", "input_prescale")


class CompressedTensors(LinearMethod):
    @classmethod
    def from_config(cls, keys: ConfigKeys) -> Self:
        ConfigKeys(keys.take("sparsity_config", {}), "sparsity_config").one_of("format", "dense")
        default_format, groups, schemes = keys.take("format"), keys.take("config_groups", {}), []
        if not isinstance(groups, dict):
            raise keys.refusal("config_groups", groups)
        for name, config in groups.items():
            group = ConfigKeys(config, name)
            own_format, weights = group.take("format", default_format), group.take("weights")
            if weights and own_format not in _FORMATS:
                raise keys.refusal("format", own_format, f", only {', '.join(_FORMATS)}")
            if weights and own_format in _FP4_FORMATS:
                where = f"the weights of {name}"
                schemes.append(_fp4_scheme(ConfigKeys(weights, where), _FP4_FORMATS[own_format]))
            elif weights:
                scheme = _weight_scheme(ConfigKeys(weights, f"the weights of {name}"))
                inputs = group.take("input_activations", {})
                w8a8 = _is_w8a8(scheme, ConfigKeys(inputs, f"the activations of {name}"))
                schemes.append(scheme._replace(w8a8=w8a8))
            group.refuse_unread_features()
        return cls(tuple(schemes))

    def unpack(self, module: "StoredLinear") -> "Quantized":
        if name := next(filter(module.has, _CORRECTIONS), None):
            raise SetupError(f"{module.prefix}{name} is not supported")
        name = "weight_packed" if module.has("weight_packed") else "weight"
        sizes = {scheme.columns for scheme in self.schemes if scheme.is_fp4}
        others = [scheme for scheme in self.schemes if not scheme.is_fp4]
        # Of all these formats, only 4-bit floats have two codes in an element.
        if sizes and (not others or module.shape(name) == (module.outputs, module.inputs // 2)):
            return module.fp4_matrix(name, sizes)
        return self._unpack_linear(module, others)

    @staticmethod
    def _unpack_linear(module: "StoredLinear", schemes: list[Scheme]) -> "Quantized":
        outputs, inputs = module.outputs, module.inputs
        # FP8 checkpoints call a block's scale its inverse, and multiply by it all the same.
        name = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
        scales = module.read(name).float()
        scales = scales.view(-1, 1) if scales.ndim < 2 else scales
        scales = scales.squeeze(1, 3) if scales.ndim == 4 else scales  # ModelOpt's blocks
        if module.has("weight_packed"):
            bits = 4 if module.words("weight_packed").shape[1:] == (-(-inputs // 8),) else 8
            words = module.words("weight_packed", outputs, -(-inputs * bits // 32))
            # Packing added `offset` to make the codes unsigned.
            codes, offset = module.fields(words, bits)[:, :inputs], 2 ** (bits - 1)
        else:
            codes, bits, offset = module.byte_codes("weight"), 8, 0
        schemes = [each for each in schemes if each.bits == bits] or schemes
        ungrouped = (schemes[0]._replace(rows=rows, columns=0) for rows in (0, 1))
        fitting = [s for s in (*schemes, *ungrouped) if module.grid(s) == scales.shape]
        if not fitting:
            found = f"{module.prefix}{name} is {list(scales.shape)}"
            raise SetupError(f"{found}, which fits no scheme in config.json")
        zeros = scales.new_zeros(scales.shape)
        if module.has("weight_zero_point"):
            zeros = module.read("weight_zero_point")
            if zeros.itemsize == 4 and not zeros.is_floating_point():  # words, along the outputs
                zeros = module.fields(zeros.T, bits).T[:outputs].float() - offset
            if zeros.numel() != scales.numel():
                raise SetupError(f"{module.prefix}weight_zero_point does not match its scales")
        scales, zeros = (
            grid.repeat_interleave(fitting[0].rows or outputs, dim=0)[:outputs]
            for grid in (scales, zeros.float().reshape(scales.shape) + offset)
        )
        matrix = module.matrix(
            codes, scales, zeros, module.groups("weight_g_idx", fitting[0]), bits
        )
        # Scales of one shape do not tell two schemes apart, so the more exact product is taken.
        return replace(matrix, quantize_input=all(each.w8a8 for each in fitting))


def _fp4_scheme(keys: ConfigKeys, scheme: Scheme) -> Scheme:
    """Checks the keys of an FP4 scheme. Activations keep 16 bits, whatever the checkpoint says."""
    keys.one_of("type", "float")
    keys.one_of("num_bits", 4)
    keys.one_of("symmetric", True)
    keys.one_of("group_size", scheme.columns)
    keys.one_of("actorder", None, False, "weight", "static")
    keys.refuse_unread_features()
    return scheme


def _weight_scheme(keys: ConfigKeys) -> Scheme:
    if keys.one_of("type", "int", "float") == "int":
        kind = f"int{keys.one_of('num_bits', 8, 4)}"
    else:
        kind = f"float{keys.one_of('num_bits', 8)}"
        keys.one_of("symmetric", True)
    block, size = keys.block("block_structure"), keys.group_size(-1)
    strategy = keys.one_of("strategy", None, "tensor", "channel", "group", "block")
    act_order = keys.take("actorder") in ("group", "dynamic", True)
    keys.refuse_unread_features()
    rows, columns = block or (0 if strategy == "tensor" else 1, size)
    return Scheme(kind, rows, columns, act_order)


def _is_w8a8(weights: Scheme, inputs: ConfigKeys) -> bool:
    """True if a symmetric scale for each token is at least as exact as what `inputs` asks for."""
    kind = f"{inputs.take('type')}{inputs.take('num_bits')}"
    if kind != weights.kind or weights.bits != 8 or not inputs.take("symmetric", True):
        return False
    # A finer scale makes FP8 no more exact, but it does integers.
    return kind == "float8" or inputs.take("strategy") in ("tensor", "token")
