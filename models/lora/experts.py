"""Brings an adapter's factors for routed experts into one form, whichever way peft saved them.

With transformers 4, each expert had modules of its own. With `target_parameters`, and always with
transformers 5, one pair of factors covers a stacked tensor.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from baton.models.lora.files import AdapterConfig
from baton.models.traits import ExpertsSpec
from baton.proto.errors import SetupError

UP, DOWN = "experts.gate_up", "experts.down"  # the modules of their `Factors`
# The name of transformers' module, which need not be the checkpoint's, and the rest.
EXPERTS_MODULE = re.compile(r"((?:.*\.)?experts)(?:\.(.+))?")

Modules = dict[str, dict[str, Tensor]]


class ExpertFactors(NamedTuple):
    """The scaled LoRA factors of a layer's experts, with gates before up projections."""

    module: str
    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, outputs, rank]


class ExpertFactorsReader:
    """Reads the modules that lie under the experts of one layer."""

    def __init__(
        self, spec: ExpertsSpec, hidden_size: int, config: AdapterConfig, layer: int, max_rank: int
    ) -> None:
        self._spec, self._config, self._layer, self._max_rank = spec, config, layer, max_rank
        width, inner = spec.width(hidden_size), spec.intermediate_size
        self._shapes = {UP: (spec.up_matrices * inner, width), DOWN: (width, inner)}

    def read(self, modules: Modules) -> Iterator[ExpertFactors]:
        first = EXPERTS_MODULE.fullmatch(next(iter(modules)))
        assert first
        unread = dict(modules)
        read = self._stacked if first[1] in modules else self._separate
        yield from read(first[1], unread)
        if unread:
            raise SetupError(f"{next(iter(unread))} is not a projection of this model's experts")

    def _separate(self, prefix: str, unread: Modules) -> Iterator[ExpertFactors]:
        """A gate and an up projection become one matrix, in which each has ranks of its own."""
        spec, config = self._spec, self._config
        for target, names in (UP, [spec.gate, spec.up][-spec.up_matrices :]), (DOWN, [spec.down]):
            (outputs, inputs), found = self._shapes[target], []
            rows = outputs // len(names)
            for expert in range(spec.num_experts):
                for half, name in enumerate(names):
                    tensors = unread.pop(module := f"{prefix}.{expert}.{name}", None)
                    if tensors and config.targets(module, self._layer):
                        rank = self._rank(module, 1)
                        a, b = _pair(module, tensors, (rank, inputs), (rows, rank))
                        found.append((expert, half, a, b * config.scale(module)))
            if not found:
                continue
            most = max(len(a) for _, _, a, _ in found)
            all_a = torch.zeros(spec.num_experts, len(names), most, inputs)
            all_b = torch.zeros(spec.num_experts, len(names), rows, len(names), most)
            for expert, half, a, b in found:
                all_a[expert, half, : len(a)], all_b[expert, half, :, half, : len(a)] = a, b
            yield ExpertFactors(target, all_a.flatten(1, 2), all_b.view(len(all_b), outputs, -1))

    def _stacked(self, prefix: str, unread: Modules) -> Iterator[ExpertFactors]:
        """Reads the factors of experts that are stored as stacked tensors.

        peft wraps the module once for each tensor, so the first tensor's is the inner one.
        """
        spec, config, count = self._spec, self._config, self._spec.num_experts
        names = {UP: "gate_up_proj" if spec.gate else "up_proj", DOWN: "down_proj"}
        parameters = {target: f"{prefix}.{name}" for target, name in names.items()}
        targets = [target for target in names if config.targets_parameter(parameters[target])]
        modules = dict(zip(reversed(targets), (prefix, f"{prefix}.base_layer"), strict=False))
        is_flipped = self._is_flipped(modules, unread)
        for target, module in modules.items():
            outputs, inputs = self._shapes[target][:: -1 if is_flipped else 1]
            rank = self._rank(parameters[target], spec.up_matrices if target == UP else 1)
            shapes = (count * rank, inputs), (outputs, count * rank)
            a, b = _pair(module, unread.pop(module, {}), *shapes)
            a, b = a.reshape(count, rank, inputs), b.reshape(outputs, rank, count).permute(2, 0, 1)
            a, b = (b.mT, a.mT) if is_flipped else (a, b)
            if target == UP:
                b = b[:, spec.stacked_rows(range(spec.intermediate_size))]
            yield ExpertFactors(target, a, b * config.scale(parameters[target]))

    def _is_flipped(self, modules: dict[str, str], stored: Modules) -> bool:
        """True if `lora_A` spans the outputs. Releases of peft and transformers differ in that."""
        for target, module in modules.items():
            outputs, inputs = self._shapes[target]
            if outputs != inputs:
                a = stored.get(module, {}).get("lora_A.weight")
                return a is not None and a.shape[-1:] == (outputs,)
        if modules:
            square = next(iter(modules.values()))
            raise SetupError(f"{square} adapts only square matrices, so its factors fit both ways")
        return False

    def _rank(self, module: str, matrices: int) -> int:
        """A module's LoRA rank, checked against a limit that doubles for two joined matrices."""
        if (rank := self._config.rank(module)) > matrices * self._max_rank:
            limit = f"{'twice ' * (matrices - 1)}--max-lora-rank {self._max_rank}"
            raise SetupError(f"{module} has rank {rank}, above {limit}")
        return rank


def _pair(module: str, tensors: dict[str, Tensor], *shapes: tuple[int, int]) -> list[Tensor]:
    wanted = dict(zip(("lora_A.weight", "lora_B.weight"), shapes, strict=True))
    if other := tensors.keys() - wanted.keys():
        raise SetupError(f"{module}.{other.pop()} is not supported in an expert")
    return [checked_tensor(module, tensors, key, shape) for key, shape in wanted.items()]


def checked_tensor(
    module: str, tensors: dict[str, Tensor], key: str, shape: tuple[int, ...]
) -> Tensor:
    """One of a module's tensors, in float32."""
    if key not in tensors:
        raise SetupError(f"{module} lacks {key}")
    if (found := tensors[key].shape) != shape:
        raise SetupError(f"{key} of {module} is {list(found)}, not {list(shape)}")
    return tensors[key].float()
