"""Loads the weights of a target and its draft onto one rank, and works out their identity."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from baton.engine.config import EngineConfig
from baton.engine.execution import determinism, routed_experts
from baton.engine.execution.device import (
    choose_dtype,
    choose_kernels,
    quantizes_activations,
    rounds_for_4_bits,
    take_device,
)
from baton.engine.execution.rank import Rank
from baton.engine.execution.runner import Runner
from baton.engine.execution.state_plan import TARGET
from baton.engine.media.cross import refuse_unsupported_flags
from baton.engine.media.tower_runner import TowerRunner
from baton.engine.speculation.drafter import Drafter
from baton.engine.speculation.heads import EagleDrafter
from baton.engine.speculation.loading import load_drafter, load_own_head
from baton.engine.weights.reloader import Reloader, settings_of
from baton.models.dispatch import AllToAll
from baton.models.encoder import Encoder
from baton.models.encoder_spec import EncoderSpec
from baton.models.exchange import ExpertExchange
from baton.models.families.encoder_decoder import CrossDecoderSpec, EncoderDecoderSpec
from baton.models.heads.tasks import TaskHeads, load_heads
from baton.models.layers.loader import Loader
from baton.models.loading.config_files import read_config
from baton.models.loading.hub import Checkpoint, fetch_checkpoint
from baton.models.loading.refill import RecordingStore
from baton.models.loading.sources import CheckpointWeights, RandomWeights, WeightSource
from baton.models.loading.store import WeightStore
from baton.models.lora.slots import AdapterSlots
from baton.models.parallel import Shard
from baton.models.quantization.formats import read_quantization
from baton.models.registry import build_model, load_spec
from baton.models.spec import ModelSpec
from baton.proto.codec import PROTOCOL_VERSION
from baton.proto.errors import SetupError

_log = logging.getLogger(__name__)


@torch.inference_mode()
def load_weights(checkpoint: Checkpoint, config: EngineConfig, store: WeightStore) -> torch.device:
    """Fills `store` as `load_model` would for a single rank, and does nothing else."""
    spec, device = read_spec(checkpoint, config), take_device(config, 0)
    dtype = choose_dtype(config, spec, device)
    try:
        build_model(_loader(checkpoint, config, device, dtype, Shard(), store)[0], spec, context=1)
    except torch.OutOfMemoryError as error:
        raise SetupError(f"{checkpoint.name} does not fit on {device}: {error}") from error
    return device


def read_spec(checkpoint: Checkpoint, config: EngineConfig) -> ModelSpec:
    spec = load_spec(checkpoint.folder, config.model_impl, config.trust_remote_code)
    if config.deterministic:
        determinism.refuse_uncovered(spec, config)
    return spec


def choose_context(config: EngineConfig, spec: ModelSpec) -> int:
    if (context := config.max_model_len or spec.default_context) > spec.context:
        raise SetupError(f"--max-model-len {context} is beyond the model's limit of {spec.context}")
    return context


def open_source(
    folder: Path, config: EngineConfig, device: torch.device, dtype: torch.dtype
) -> WeightSource:
    if config.load_format == "dummy":
        return RandomWeights(device, dtype)
    return CheckpointWeights(folder, device, dtype)


def _loader(
    source: Checkpoint,
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
    shard: Shard,
    store: WeightStore,
) -> tuple[Loader, str]:
    """A loader for the checkpoint, and the identity of its config and weights."""
    real = config.load_format != "dummy"
    weights = open_source(source.folder, config, device, dtype)
    identity = f"{source.config_digest} {weights.digest()}"
    quantization = read_quantization(read_config(source.folder), config.quantization, not real)
    if not quantizes_activations(config, device, dtype):
        quantization = quantization.weights_only()
    store.open(f"{identity} {config.weights_form}")
    options = (shard, config.kv_cache_dtype == "fp8", config.enable_expert_parallel)
    load = Loader(
        weights, choose_kernels(config, device), *options, quantization=quantization, store=store
    )
    return load, identity


def load_towers(
    checkpoint: Checkpoint, spec: ModelSpec, config: EngineConfig, device: torch.device
) -> TowerRunner:
    """Readies the checkpoint's tower. Raises SetupError if it has none that can be used."""
    if spec.tower is None:
        raise SetupError(f"{checkpoint.name} has no tower that Baton can run")
    dtype = choose_dtype(config, spec, device)
    return TowerRunner(
        spec.tower,
        config,
        lambda: _loader(checkpoint, config, device, dtype, Shard(), WeightStore()),
    )


def load_encoder_weights(
    checkpoint: Checkpoint,
    spec: EncoderSpec,
    config: EngineConfig,
    device: torch.device,
    shard: Shard,
    store: WeightStore,
) -> tuple[Encoder, TaskHeads, str]:
    """This rank's part of an encoder, its heads, and the identity of its config and weights."""
    dtype = choose_dtype(config, spec, device)
    load, identity = _loader(checkpoint, config, device, dtype, shard, store)
    open_weights = partial(open_source, config=config, device=device, dtype=torch.float32)
    heads = load_heads(checkpoint.folder, spec, load, open_weights, None)
    return Encoder(load, spec, choose_context(config, spec)), heads, identity


def load_runner(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    config: EngineConfig,
    rank: Rank,
    store: WeightStore,
    context: int,
    samples: int,
) -> tuple[Runner, Reloader]:
    """The runner, with no pool yet, and the means to give it new weights."""
    real = config.load_format != "dummy"
    if isinstance(spec, CrossDecoderSpec):
        refuse_unsupported_flags(config, spec)
    identity = {"dtype": rank.dtype_name, "kv_dtype": config.kv_cache_dtype}
    identity["protocol"] = str(PROTOCOL_VERSION)

    if regime := spec.rope_regime(context):
        identity["rope"] = regime
    if spec.code_identity:
        identity["code"] = spec.code_identity
    if config.deterministic:
        identity["deterministic"] = determinism.arithmetic(rank, config)
    if config.quantization:
        identity["quantization"] = config.quantization
    if rounds_for_4_bits(config, rank.device):
        identity["activations"] = "8 bits"

    def loader(role: str, source: Checkpoint, store: WeightStore) -> Loader:
        load, identity[role] = _loader(source, config, rank.device, rank.dtype, rank.shard, store)
        if load.quantization.has_w8a8:
            identity[f"{role}_activations"] = "8 bits"
        return load

    if config.enable_lora:
        sizes, experts = (config.max_loras, config.max_lora_rank), config.enable_expert_lora
        rank.adapters = AdapterSlots(spec, *sizes, rank.device, rank.dtype, experts)
    matrices: dict[str, Sequence[Any]] = {}
    settings, own_head = settings_of(spec), None  # before the model's code can change its config
    target = loader("target", checkpoint, store)
    target = replace(target, adapters=rank.adapters, store=RecordingStore(store, matrices))
    # Not for a draft's experts: each replica makes as many draft passes as it likes.
    exchange = None
    if config.shares_experts:
        assert rank.shard.world is not None
        exchange = ExpertExchange(rank.shard, AllToAll(rank.shard.world), rank.device)
    recorder = None
    if config.enable_return_routed_experts:
        recorder, identity["routed_experts"] = routed_experts.ExpertsRecorder(rank, spec), "kept"
    chosen = recorder.chosen if recorder else None
    layers = replace(target, exchange=exchange, chosen_experts=chosen)
    model, drafter = build_model(layers, spec, context), Drafter()
    rank.exchange = exchange if exchange and exchange.is_used else None
    if config.drafts_with_weights:
        draft = fetch_checkpoint(str(config.draft_model), weights=real)
        folders = (checkpoint.folder, draft.folder)
        try:
            load = loader("draft", draft, WeightStore())
            drafter = load_drafter(config, rank, load, folders, model, context)
        except SetupError as error:
            raise SetupError(f"cannot draft with {draft.name}: {error}") from error
    elif config.drafts_with_own_head:
        own = replace(target, adapters=None, store=RecordingStore(WeightStore(), matrices))
        if head_drafter := load_own_head(config, rank, own, model):
            drafter, identity["draft"] = head_drafter, "mtp"
            own_head = head_drafter.head if isinstance(head_drafter, EagleDrafter) else None
    states = {TARGET: model.state_specs, **drafter.state_specs}
    if recorder:
        states[routed_experts.NAME] = recorder.state_specs
    rank.make_state(states, context, spec.vocab_size, samples)
    if len(rank.plan.cache.policies) > 1:  # so that workers that group layers otherwise never pair
        identity["cache_layout"] = "2"
    open_weights = partial(open_source, config=config, device=rank.device, dtype=torch.float32)
    heads = load_heads(checkpoint.folder, spec, target, open_weights, model)
    towers = None
    if spec.tower and not config.language_model_only:
        try:
            towers = load_towers(checkpoint, spec, config, rank.device)
        except SetupError as error:  # people publish such checkpoints with only their text model
            if isinstance(spec, EncoderDecoderSpec):
                raise
            _log.warning("this worker takes only text: %s", error)
    reloader = Reloader(
        checkpoint=checkpoint,
        settings=settings,
        names=target.weights.names(),
        loader=replace(target, weights=RandomWeights(rank.device, rank.dtype)),  # closes the files
        open_module=open_weights,
        context=context,
        store=store,
        matrices=matrices,
        model=model,
        heads=heads,
        own_head=own_head,
        towers=towers,
        identity=identity,
    )
    return Runner(rank, model, heads, drafter, samples, towers, recorder), reloader
