"""bitsandbytes: NF4 or its own FP4, whose scales may be quantised again, or INT8 by row.

A 4-bit matrix is flattened before it is cut into blocks, so a block may run on into the next row.
"""

import json
import math
from typing import TYPE_CHECKING, Any, Self

from baton.kernels.linear.tables import TABLES
from baton.models.quantization.config_keys import ConfigKeys
from baton.models.quantization.method import LinearMethod
from baton.models.quantization.scheme import NF4, Scheme
from baton.proto.errors import SetupError

if TYPE_CHECKING:
    from torch import Tensor

    from baton.kernels.linear.quantized import Matrix
    from baton.models.quantization.stored import StoredLinear

_KINDS = {"fp4": "bnb_fp4", "nf4": "nf4"}  # the first is the default
_LEAST_GROUP = 16  # smaller groups would be padded to this


class BitsAndBytes(LinearMethod):
    @classmethod
    def from_config(cls, keys: ConfigKeys) -> Self:
        if keys.take("load_in_8bit"):
            return cls((Scheme("int8", 1, 0),))
        if not keys.take("load_in_4bit"):
            raise SetupError("the bitsandbytes config sets neither load_in_4bit nor load_in_8bit")
        return cls((NF4._replace(kind=_KINDS[keys.one_of("bnb_4bit_quant_type", *_KINDS)]),))

    def unpack(self, module: "StoredLinear") -> "Matrix":
        if not module.has("SCB"):
            return _four_bits(module)
        if module.has("weight_format") and module.read("weight_format").any():
            raise SetupError(f"{module.prefix}weight is in a GPU's tiles: save the model again")
        scales = module.read("SCB", module.outputs).float()[:, None] / 127
        groups = module.groups_of(module.inputs)
        return module.matrix(module.byte_codes("weight"), scales, 0 * scales, groups, 8)


def _four_bits(module: "StoredLinear") -> "Matrix":
    outputs, inputs = module.outputs, module.inputs
    kind, state = _state(module)
    table, block = module.read("weight.quant_map", 16).tolist(), _size(module, state, "blocksize")
    if not all(abs(a - b) < 1e-3 for a, b in zip(table, TABLES[kind], strict=True)):
        raise SetupError(f"{module.prefix}weight.quant_map is not the table of {kind}")
    if state.get("shape") != [outputs, inputs]:
        found = f"{module.prefix}weight was {state.get('shape')!r:.40}"
        raise SetupError(f"{found} before it was quantised, not {[outputs, inputs]}")
    # The bytes may be stored as any type, so that FSDP can divide them.
    codes = module.fields(module.read("weight").reshape(1, -1), 4, high_first=True)[0]
    if len(codes) < outputs * inputs:
        raise SetupError(f"{module.prefix}weight has {len(codes)} of {outputs * inputs} codes")

    group = math.gcd(block, inputs)  # so many weights always lie in one block and one row
    scales = _block_scales(module, state, -(-outputs * inputs // block))
    scales = scales.repeat_interleave(block // group)[: outputs * inputs // group]
    codes = codes[: outputs * inputs].view(outputs, inputs)
    matrix = module.table_matrix(kind, codes, scales.view(outputs, -1))
    return matrix if group >= _LEAST_GROUP else module.expanded(matrix)


def _state(module: "StoredLinear") -> tuple[str, dict[str, Any]]:
    """The name of the module's table, and the JSON object that is stored as a tensor of bytes."""
    for own, kind in _KINDS.items():
        if module.has(name := f"weight.quant_state.bitsandbytes__{own}"):
            try:
                return kind, dict(json.loads(bytes(module.read(name).tolist())))
            except (ValueError, TypeError) as error:
                raise SetupError(f"{module.prefix}{name} holds no JSON object") from error
    raise SetupError(f"{module.prefix}weight has neither a quant_state of bitsandbytes nor SCB")


def _size(module: "StoredLinear", state: dict[str, Any], key: str) -> int:
    if not isinstance(size := state.get(key), int) or not 0 < size <= 4096:
        raise SetupError(f"{key} {size!r:.40} of {module.prefix}weight is not supported")
    return size


def _block_scales(module: "StoredLinear", state: dict[str, Any], blocks: int) -> "Tensor":
    """Each block's scale in float32.

    Nested scales are bytes that a second table decodes, in blocks with scales of their own.
    """
    scales = module.read("weight.absmax", blocks)
    if scales.is_floating_point():
        return scales.float()
    size, offset = _size(module, state, "nested_blocksize"), state.get("nested_offset")
    if scales.itemsize > 1 or not isinstance(offset, int | float):
        raise SetupError(f"the nested scales of {module.prefix}weight are damaged")
    table = module.read("weight.nested_quant_map", 256).float()
    outer = module.read("weight.nested_absmax", -(-blocks // size)).float()
    return table[scales.int()] * outer.repeat_interleave(size)[:blocks] + offset
