"""Chooses a rank's device, and the number type that the model runs in there."""

import logging

import torch

from baton.engine.cards import card_bytes
from baton.engine.config import EngineConfig
from baton.kernels.backend import (
    Kernels,
    deterministic_kernels,
    kernels_for,
    with_8_bit_activations,
)
from baton.models.spec import ModelSpec
from baton.proto.errors import SetupError

_BFLOAT16_FROM, _FP8_FROM = (8, 0), (8, 9)  # compute capabilities: Ampere and Ada

_log = logging.getLogger(__name__)


def choose_device(config: EngineConfig, rank: int) -> torch.device:
    """The device of a rank. Without --gpus, ranks take consecutive cards, wrapping round."""
    name = config.device
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind not in ("auto", "cuda") or not (index or "0").isdecimal():
        raise SetupError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if not torch.cuda.is_available():
        if card_bytes():
            _try_card(torch.device("cuda"))  # for torch's own account of the cause
        if name == "auto":
            return torch.device("cpu")
    if (named := max(config.cards or [int(index or 0)])) >= (cards := torch.cuda.device_count()):
        raise SetupError(f"cuda:{named} was asked for, but torch sees {cards} GPUs")
    return torch.device("cuda", config.cards[rank] if config.cards else (named + rank) % cards)


def take_device(config: EngineConfig, rank: int) -> torch.device:
    """Chooses the device, and makes it the calling thread's current one."""
    device = choose_device(config, rank)
    if config.threads:
        torch.set_num_threads(config.threads)
    if device.type == "cuda":
        _try_card(device)
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
        torch.backends.cudnn.allow_tf32 = False  # or towers' float32 convolutions keep 10 bits
        if torch.version.hip:
            _log.warning("ROCm is untested: Baton has never run on an AMD card")
    return device


def choose_kernels(config: EngineConfig, device: torch.device) -> Kernels:
    kernels = _deterministic_kernels(device) if config.deterministic else kernels_for(device)
    return with_8_bit_activations(kernels) if rounds_for_4_bits(config, device) else kernels


def rounds_for_4_bits(config: EngineConfig, device: torch.device) -> bool:
    """True if 4-bit integer weights may get 8-bit activations, whatever their scheme says."""
    return device.type == "cpu" and config.activation_quantization == "on"


def _deterministic_kernels(device: torch.device) -> Kernels:
    is_gpu = device.type == "cuda"
    if is_gpu and (torch.version.hip or torch.cuda.get_device_capability(device) < _BFLOAT16_FROM):
        raise SetupError("--deterministic needs an Ampere or a later card")
    return deterministic_kernels(device)


def choose_dtype(config: EngineConfig, spec: ModelSpec, device: torch.device) -> torch.dtype:
    """The type of weights and activations. Raises SetupError if a flag asks for a wrong one."""
    gpu, rocm = device.type == "cuda", bool(torch.version.hip)
    capability = torch.cuda.get_device_capability(device) if gpu else (0, 0)
    lacks_bfloat16 = gpu and not rocm and capability < _BFLOAT16_FROM
    if config.kv_cache_dtype == "fp8" and gpu and (rocm or capability < _FP8_FROM):
        raise SetupError("--kv-cache-dtype fp8 needs an Ada, a Hopper or a later card")
    if config.dtype == "float16" and not spec.fits_float16:
        raise SetupError(f"{spec.config.model_type} overflows in --dtype float16: use auto")
    if config.dtype == "bfloat16" and lacks_bfloat16:
        raise SetupError("--dtype bfloat16 needs an Ampere or a later card: use auto")

    if config.dtype != "auto":
        dtype: torch.dtype = getattr(torch, config.dtype)
        return dtype
    if gpu and spec.fits_float16 and (spec.prefers_float16 or lacks_bfloat16):
        return torch.float16
    return torch.bfloat16 if gpu and not lacks_bfloat16 else torch.float32


def quantizes_activations(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """True if weights whose scheme is W8A8 are to get 8-bit activations."""
    gpu, choice = device.type == "cuda", config.activation_quantization
    is_hopper = gpu and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)
    has_kernels = is_hopper and dtype.itemsize == 2
    if choice == "on" and gpu and not has_kernels:
        raise SetupError("--activation-quantization on needs a Hopper card and a 16-bit --dtype")
    return choice == "on" or (choice == "auto" and has_kernels)


def _try_card(device: torch.device) -> None:
    """Runs one kernel, which also fails on a card that this build of torch has no code for."""
    try:
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:  # the latter from a build for the CPU
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if "out of memory" in cause:
            raise SetupError(f"other processes have taken all memory of {device}") from error
        raise SetupError(
            f"this host has a GPU, but torch {torch.__version__} cannot use it: {cause}. Install "
            "a torch that suits the card and its driver, or pass --device cpu"
        ) from error
