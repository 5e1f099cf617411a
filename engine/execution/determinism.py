"""What --deterministic covers, and which workers it lets exchange KV."""

import math
from collections.abc import Iterator
from importlib.metadata import version

import torch

from baton.engine.config import EngineConfig
from baton.engine.execution.rank import Rank
from baton.models.families.gemma4 import Gemma4Spec
from baton.models.quantization.method import LinearMethod
from baton.models.spec import ModelSpec
from baton.models.traits import AttentionSpec, DecoderSpec
from baton.proto.errors import SetupError
from baton.proto.release import VERSION


def refuse_uncovered(spec: ModelSpec, config: EngineConfig) -> None:
    """Raises SetupError if some kernel of this model, under these flags, is not invariant."""
    for what in (*_uncovered_kinds(spec), *_uncovered_flags(spec, config)):
        raise SetupError(f"--deterministic does not cover {what}")


def arithmetic(rank: Rank, config: EngineConfig) -> str:
    """Names all that decides a deterministic worker's bits besides its weights and number type."""
    machine = torch.backends.cpu.get_cpu_capability()
    if rank.device.type == "cuda":
        machine = f"{torch.cuda.get_device_capability(rank.device)} {version('triton')}"
    ranks = rank.shard.size, config.enable_expert_parallel and rank.shard.size > 1
    return f"{VERSION} {torch.__version__} {machine} {ranks}"


def _uncovered_kinds(spec: ModelSpec) -> Iterator[str]:
    if not isinstance(spec, DecoderSpec) or type(spec) not in (DecoderSpec, Gemma4Spec):
        yield f"{spec.config.model_type}, which is not one of Baton's own plain decoders"
        return
    for mixer in spec.mixers:
        if type(mixer) is not AttentionSpec:
            yield f"{mixer.implementation.rpartition(':')[2]} layers"
        elif mixer.qk_norm_across_heads or mixer.output_gate:
            yield "attention with an output gate, or with one norm across its heads"
    # PyTorch's two ways to add a multiple agree only if that is a power of two.
    if isinstance(spec, Gemma4Spec) and math.log(spec.per_layer_size or 1, 4) % 1:
        yield f"per-layer inputs of size {spec.per_layer_size}"


def _uncovered_flags(spec: ModelSpec, config: EngineConfig) -> Iterator[str]:
    if type(spec.quantization) is not LinearMethod or config.quantization:
        yield "quantised weights"
    if config.kv_cache_dtype != "auto":
        yield f"--kv-cache-dtype {config.kv_cache_dtype}"
    if config.enable_lora:
        yield "LoRA adapters"
    if config.shares_experts:
        yield "--data-parallel-size with --enable-expert-parallel"
    if spec.tower and not config.language_model_only:
        yield "pictures and sound: pass --language-model-only"
