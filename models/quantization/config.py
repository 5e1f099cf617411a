"""What a `quantization_config` says. Whatever Baton cannot run is refused here. It needs no torch.

Which modules are quantised is not read from it: their stored tensors show that.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from baton.proto.errors import SetupError


class Scheme(NamedTuple):
    """`rows` by `columns` weights share a scale, where 0 is all of them."""

    kind: str  # int4, int8 or float8
    rows: int
    columns: int
    act_order: bool = False
    w8a8: bool = False  # whether activations are quantised to the same type

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8


@dataclass(frozen=True)
class Quantization:
    layout: str = ""  # of the stored matrices: awq, gptq, gptq_v2, fp8 or compressed-tensors
    schemes: tuple[Scheme, ...] = ()  # that they may have
    at_load: Scheme | None = None  # what becomes of the other projections

    @property
    def has_w8a8(self) -> bool:
        return any(scheme.w8a8 for scheme in (*self.schemes, self.at_load) if scheme)

    def weights_only(self) -> "Quantization":
        """The same weights, multiplied with activations that are not quantised."""
        schemes = tuple(scheme._replace(w8a8=False) for scheme in self.schemes)
        at_load = self.at_load and self.at_load._replace(w8a8=False)
        return replace(self, schemes=schemes, at_load=at_load)


# Makers add many keys that only record how a checkpoint was made, so unread keys are ignored.
# The exceptions name a feature that changes what the stored numbers mean: a rotation or another
# transform, sparsity, a kernel's own packing, a correcting adapter, or another kind of scale.
_CHANGES_NUMBERS = re.compile(
    r"rotat|hadamard|transform(?!ers)|spars|marlin|bitblas|adapter|mxfp|nvfp"
    r"|scale_semantics|store_dtype"
)


class _Keys:
    """Hands out a config's values, and knows which were never asked for."""

    def __init__(self, config: Any, where: str) -> None:
        if not isinstance(config, dict):
            raise SetupError(f"{where} is not a JSON object")
        self._left, self._where = dict(config), where

    def take(self, key: str, default: Any = None) -> Any:
        value = self._left.pop(key, None)
        return default if value is None else value.lower() if isinstance(value, str) else value

    def one_of(self, key: str, *known: Any) -> Any:
        """The first is the default."""
        if (value := self.take(key, known[0])) not in known:
            only = ", ".join(str(each) for each in known if each is not None)
            raise self.refusal(key, value, f", only {only}" if only else "")
        return value

    def rename(self, **current_names: str) -> None:
        """Moves the values of older spellings to their current keys."""
        for old, current in current_names.items():
            if old in self._left:
                self._left.setdefault(current, self._left.pop(old))

    def group_size(self, default: int) -> int:
        size = self.take("group_size", default)
        if not isinstance(size, int) or not (size > 0 or size == -1):
            raise self.refusal("group_size", size)
        return max(size, 0)

    def block(self, key: str) -> tuple[int, int] | None:
        match value := self.take(key):
            case None:
                return None
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise self.refusal(key, value)

    def refuse_unread_features(self) -> None:
        for key, value in self._left.items():
            if value and _CHANGES_NUMBERS.search(key):
                raise self.refusal(key, value)

    def refusal(self, key: str, value: Any, hint: str = "") -> SetupError:
        return SetupError(f"{key} {value!r:.80} in {self._where} is not supported{hint}")


def read_quantization(
    raw: dict[str, Any], at_load: str | None = None, dummy: bool = False
) -> Quantization:
    """`raw` is all of config.json, and `at_load` is --quantization."""
    plan = Quantization(at_load=Scheme("float8", 1, 0, w8a8=True) if at_load else None)
    name = "quantization_config" if raw.get("quantization_config") else "compression_config"
    if not raw.get(name):
        return plan
    keys = _Keys(raw[name], name)
    if (method := str(keys.take("quant_method"))) not in _METHODS:
        raise keys.refusal("quant_method", method, f", only {', '.join(_METHODS)}")
    keys.rename(w_bit="bits", wbits="bits", q_group_size="group_size")
    layout, schemes = _METHODS[method](keys)
    keys.refuse_unread_features()
    plan = replace(plan, layout=layout, schemes=tuple(schemes))
    return replace(plan, at_load=schemes[0]) if dummy and schemes else plan


def _awq(keys: _Keys) -> tuple[str, list[Scheme]]:
    for key in ("version", "format", "checkpoint_format"):  # its name has changed twice
        keys.one_of(key, "gemm")
    if (backend := keys.take("backend")) == "llm-awq":  # the others only name a kernel
        raise keys.refusal("backend", backend)
    # `zero_point` is not read: symmetric checkpoints store their zero points too, all 8.
    _check_gptqmodel_keys(keys, "awq")
    return "awq", [Scheme(f"int{keys.one_of('bits', 4)}", 1, keys.group_size(128))]


def _gptq(keys: _Keys) -> tuple[str, list[Scheme]]:
    _check_gptqmodel_keys(keys, "gptq")
    newer = keys.one_of("format", "gptq", "gptq_v2")
    layout = keys.one_of("checkpoint_format", newer, *{"gptq", "gptq_v2"} - {newer})
    kind, act_order = f"int{keys.one_of('bits', 4, 8)}", bool(keys.take("desc_act"))
    return layout, [Scheme(kind, 1, keys.group_size(128), act_order)]


def _check_gptqmodel_keys(keys: _Keys, method: str) -> None:
    keys.one_of("method", method)
    keys.one_of("pack_dtype", "int32")
    rules = keys.take("dynamic", {})
    if not isinstance(rules, dict) or not all(rule.startswith("-:") for rule in rules):
        raise keys.refusal("dynamic", rules, ", only rules that leave modules out")


def _fp8(keys: _Keys) -> tuple[str, list[Scheme]]:
    keys.one_of("fmt", "e4m3")
    keys.one_of("scale_fmt", "float", "ue8m0")
    keys.one_of("expert_dtype", "fp8")
    keys.one_of("activation_scheme", "dynamic", "static")
    rows, columns = keys.block("weight_block_size") or (0, 0)
    return "fp8", [Scheme("float8", rows, columns, w8a8=True)]


def _compressed_tensors(keys: _Keys) -> tuple[str, list[Scheme]]:
    sparsity = _Keys(keys.take("sparsity_config", {}), "sparsity_config")
    sparsity.one_of("format", "dense")
    formats = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
    stored, schemes = keys.take("format"), []
    groups = keys.take("config_groups", {})
    if not isinstance(groups, dict):
        raise keys.refusal("config_groups", groups)
    for name, config in groups.items():
        group = _Keys(config, name)
        own, weights = group.take("format", stored), group.take("weights")
        if weights and own not in formats:
            raise keys.refusal("format", own, f", only {', '.join(formats)}")
        if weights:
            scheme = _compressed_weights(_Keys(weights, f"the weights of {name}"))
            inputs = _Keys(group.take("input_activations", {}), f"the activations of {name}")
            schemes.append(scheme._replace(w8a8=_is_w8a8(scheme, inputs)))
        group.refuse_unread_features()
    return "compressed-tensors", schemes


def _is_w8a8(weights: Scheme, inputs: _Keys) -> bool:
    """True if a symmetric scale for each token is at least as exact as what `inputs` asks for."""
    kind = f"{inputs.take('type')}{inputs.take('num_bits')}"
    if kind != weights.kind or weights.bits != 8 or not inputs.take("symmetric", True):
        return False
    # A finer scale makes FP8 no more exact, but it does integers.
    return kind == "float8" or inputs.take("strategy") in ("tensor", "token")


def _compressed_weights(keys: _Keys) -> Scheme:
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


_METHODS: dict[str, Callable[[_Keys], tuple[str, list[Scheme]]]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
}
