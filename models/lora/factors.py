"""Reads an adapter's weights into host memory, and refuses any that do not fit the model."""

import io
import re

import safetensors.torch
import torch
from torch import Tensor

from baton.models.lora.experts import EXPERTS_MODULE, ExpertFactorsReader, Modules, checked_tensor
from baton.models.lora.files import AdapterConfig, read_adapter
from baton.models.traits import DecoderSpec
from baton.proto.adapters import Factors
from baton.proto.errors import SetupError
from baton.proto.sampling import Adapter

# A trained copy of a module's own bias is `base_layer.bias` if the module has factors too.
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(.+?)\.(lora_[AB]\.weight|lora_B\.bias|base_layer\.bias|bias)"
)
# transformers renames the routers of some checkpoints as it loads them.
_ROUTER = re.compile(r"mlp\.gate|block_sparse_moe\.router")
# Text never passes through these.
_UNUSED = re.compile(
    r"\b((vision|audio)_tower|embed_(vision|audio)|multi_modal_projector|visual)\."
)


def layer_module(spec: DecoderSpec, module: str) -> tuple[int, str]:
    """`(3, "mlp.up_proj")` for `model.layers.3.mlp.up_proj`, and layer -1 outside the layers."""
    longest_first = sorted(filter(None, spec.names.body), key=len, reverse=True)
    bodies = "|".join(re.escape(f"{body}.") for body in longest_first)
    found = re.fullmatch(rf"(?:{bodies})?(?:{spec.names.layers}\.([0-9]+)\.)?(.+)", module)
    return (int(found[1] or -1), found[2]) if found else (-1, module)


def read_factors(
    adapter: Adapter, spec: DecoderSpec, max_rank: int, dtype: torch.dtype, with_experts: bool
) -> list[Factors]:
    config, data = read_adapter(adapter)
    factors: list[Factors] = []
    experts: dict[int, Modules] = {}  # by layer
    try:
        for module, tensors in _by_module(data).items():
            layer = layer_module(spec, module)[0]
            if (
                0 <= layer < spec.layers
                and spec.mixture(layer)
                and EXPERTS_MODULE.fullmatch(module)
            ):
                experts.setdefault(layer, {})[module] = tensors
            elif (
                tensors.keys() == {"bias"}
                or config.targets(module, layer)
                or config.targets_parameter(f"{module}.weight")
            ):
                factors.append(_checked(spec, config, module, tensors, max_rank, dtype))
        for layer, modules in experts.items():
            mixture, first = spec.mixture(layer), next(iter(modules))
            assert mixture
            reader = ExpertFactorsReader(mixture, spec.hidden_size, config, layer, max_rank)
            for name, a, b in reader.read(modules):
                if not with_experts:
                    raise SetupError(f"it adapts {first}, which needs --enable-expert-lora")
                stored = _packed(a, first, dtype), _packed(b, first, dtype)
                factors.append(Factors(layer, name, a.shape[1], *stored, bytearray(), False))
        if not any(each.rank for each in factors):
            raise SetupError("it has weights for none of its target_modules")
    except SetupError as error:
        raise SetupError(f"cannot use the adapter {adapter.source}: {error}") from error
    return factors


def _by_module(data: bytes) -> Modules:
    """The tensors in a weights file, by module and then by the rest of their name."""
    try:
        if data.startswith(b"PK\3\4"):  # as older releases of peft saved it
            tensors = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        else:
            tensors = safetensors.torch.load(data)
        tensors = {str(name): tensor.detach() for name, tensor in tensors.items()}
    except Exception as error:  # both readers raise many types
        raise SetupError(f"its weights are not readable: {error}") from error
    modules: Modules = {}
    for name, tensor in tensors.items():
        if _UNUSED.search(name):
            continue
        if not (found := _TENSOR.fullmatch(name)):
            raise SetupError(f"{name} is not supported, only lora_A, lora_B and biases")
        modules.setdefault(found[1], {})[found[2]] = tensor
    return modules


def _checked(
    spec: DecoderSpec,
    config: AdapterConfig,
    module: str,
    tensors: dict[str, Tensor],
    max_rank: int,
    dtype: torch.dtype,
) -> Factors:
    (layer, name), has_factors = layer_module(spec, module), any("lora" in key for key in tensors)
    if layer >= spec.layers:
        raise SetupError(f"it adapts {module}, and the model has {spec.layers} layers")
    shapes, mixture = spec.projections(layer), spec.mixture(layer) if layer >= 0 else None
    if mixture and name not in shapes and _ROUTER.fullmatch(name):
        name = mixture.path(mixture.router.name)
    # Ranks and scales go by the name that was targeted.
    target = f"{module}.weight" if config.targets_parameter(f"{module}.weight") else module
    if target != module and spec.transposed:
        raise SetupError(f"target_parameters is not supported for {module}")
    if not has_factors:
        shapes = shapes | dict.fromkeys(spec.biased_norms(layer), (spec.hidden_size, 0))
    if name not in shapes and has_factors:
        raise SetupError(f"{module} is not a projection that adapters may change in this model")
    if name not in shapes:
        raise SetupError(f"{module}.bias is not supported, only biases of projections and norms")
    rank, (outputs, inputs) = config.rank(target) if has_factors else 0, shapes[name]
    if rank > max_rank:
        raise SetupError(f"{module} has rank {rank}, above --max-lora-rank {max_rank}")

    def read(key: str, *shape: int) -> Tensor:
        scale = config.scale(target) if key.startswith("lora_B") else 1
        return checked_tensor(module, tensors, key, shape) * scale

    a = _packed(read("lora_A.weight", rank, inputs), module, dtype) if rank else bytearray()
    b = _packed(read("lora_B.weight", outputs, rank), module, dtype) if rank else bytearray()
    biases = {key: read(key, outputs) for key in tensors if key.endswith("bias")}
    bias = bytearray()
    if biases:
        bias = _packed(torch.stack(list(biases.values())).sum(0), module, dtype)
    return Factors(layer, name, rank, a, b, bias, any("lora" not in key for key in biases))


def _packed(values: Tensor, module: str, dtype: torch.dtype) -> bytearray:
    data = bytearray(values.numel() * dtype.itemsize)
    if not torch.frombuffer(data, dtype=dtype).view_as(values).copy_(values).isfinite().all():
        raise SetupError(f"its weights for {module} are not finite in {dtype}")
    return data
