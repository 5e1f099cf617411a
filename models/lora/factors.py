"""Reads an adapter's weights into host memory, and refuses any that do not fit the model."""

import io
import re

import safetensors.torch
import torch
from torch import Tensor

from baton.models.lora.files import AdapterConfig, read_adapter
from baton.models.traits import DecoderSpec
from baton.proto.adapters import Factors
from baton.proto.errors import SetupError
from baton.proto.sampling import Adapter

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_UNUSED = re.compile(r"\b(vision_tower|multi_modal_projector)\.")  # text never passes through them


def layer_module(spec: DecoderSpec, module: str) -> tuple[int, str]:
    """`(3, "mlp.up_proj")` for `model.layers.3.mlp.up_proj`, and layer -1 outside the layers."""
    bodies = "|".join(re.escape(f"{body}.") for body in spec.names.body if body)
    found = re.fullmatch(rf"(?:{bodies})?{spec.names.layers}\.([0-9]+)\.(.+)", module)
    return (int(found[1]), found[2]) if found else (-1, module)


def read_factors(
    adapter: Adapter, spec: DecoderSpec, max_rank: int, dtype: torch.dtype
) -> list[Factors]:
    config, data = read_adapter(adapter)
    try:
        factors = [
            _checked(spec, config, module, pair, max_rank, dtype)
            for module, pair in _pairs(data).items()
            if config.targets(module, layer_module(spec, module)[0])
        ]
        if not factors:
            raise SetupError("it has weights for none of its target_modules")
    except SetupError as error:
        raise SetupError(f"cannot use the adapter {adapter.source}: {error}") from error
    return factors


def _pairs(data: bytes) -> dict[str, dict[str, Tensor]]:
    """The factors "A" and "B" of each module in a weights file."""
    try:
        if data.startswith(b"PK\3\4"):  # as older releases of peft saved it
            tensors = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        else:
            tensors = safetensors.torch.load(data)
        tensors = {str(name): tensor.detach() for name, tensor in tensors.items()}
    except Exception as error:  # both readers raise many types
        raise SetupError(f"its weights are not readable: {error}") from error
    pairs: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if _UNUSED.search(name):
            continue
        if not (found := _FACTOR.fullmatch(name)):
            raise SetupError(f"{name} is not supported, only lora_A and lora_B of projections")
        pairs.setdefault(found[1], {})[found[2]] = tensor
    return pairs


def _checked(
    spec: DecoderSpec,
    config: AdapterConfig,
    module: str,
    pair: dict[str, Tensor],
    max_rank: int,
    dtype: torch.dtype,
) -> Factors:
    (layer, name), rank = layer_module(spec, module), config.rank(module)
    if layer >= spec.layers:
        raise SetupError(f"it adapts {module}, and the model has {spec.layers} layers")
    if layer < 0 or name not in (shapes := spec.projections(layer)):
        raise SetupError(f"{module} is not a projection of this model's attention or dense MLP")
    if rank > max_rank:
        raise SetupError(f"{module} has rank {rank}, above --max-lora-rank {max_rank}")
    outputs, inputs = shapes[name]
    stored = []
    for kind, shape, scale in (
        ("A", (rank, inputs), 1),
        ("B", (outputs, rank), config.scale(module)),
    ):
        if kind not in pair:
            raise SetupError(f"{module} lacks lora_{kind}")
        if pair[kind].shape != shape:
            raise SetupError(
                f"lora_{kind} of {module} is {list(pair[kind].shape)}, not {list(shape)}"
            )
        stored.append(bytearray(shape[0] * shape[1] * dtype.itemsize))
        values = torch.frombuffer(stored[-1], dtype=dtype).view(shape)
        if not values.copy_(pair[kind].float() * scale).isfinite().all():
            raise SetupError(f"lora_{kind} of {module} is not finite in {dtype}")
    return Factors(layer, name, rank, *stored)
