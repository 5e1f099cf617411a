"""Loads a model onto one rank, sizes its pool, and runs every kind of step before any request."""

import logging
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from baton.engine.config import EngineConfig
from baton.engine.execution.device import choose_dtype, quantizes_activations, take_device
from baton.engine.execution.host_cache import HostCache
from baton.engine.execution.pool_size import fitting_context, host_slabs, pool_slabs, settled_bytes
from baton.engine.execution.rank import Rank
from baton.engine.execution.runner import Runner
from baton.engine.execution.state_plan import TARGET
from baton.engine.execution.timing import attention_parity, measure_costs, tokens_beside_decodes
from baton.engine.execution.warmup import compile_kernels, record_graphs
from baton.engine.guidance.processors import installed
from baton.engine.scheduling.budget import Budget
from baton.engine.speculation.costs import StepCosts
from baton.engine.speculation.drafter import Drafter
from baton.engine.speculation.loading import load_drafter
from baton.kernels.backend import kernels_for
from baton.models.heads.pooling import EmbeddingHead
from baton.models.layers.loader import Loader
from baton.models.loading.config_files import read_config
from baton.models.loading.hub import Checkpoint, fetch_checkpoint
from baton.models.loading.sources import CheckpointWeights, RandomWeights, WeightSource
from baton.models.loading.store import WeightStore
from baton.models.lora.slots import AdapterSlots
from baton.models.parallel import Shard
from baton.models.quantization.formats import read_quantization
from baton.models.registry import build_model, load_spec
from baton.models.spec import ModelSpec
from baton.proto.codec import PROTOCOL_VERSION
from baton.proto.errors import SetupError
from baton.proto.hashing import tagged_digest
from baton.proto.sampling import MAX_CHOICES
from baton.proto.steps import Span, StepPlan

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    spec: ModelSpec
    fingerprint: str  # of all that decides the KV of given tokens
    weights: str  # the checkpoint's identity, whatever the ranks, the types and the draft
    context: int
    rows: int
    budget: Budget
    speculates: bool
    costs: StepCosts | None  # measured only where they decide how much to draft


@torch.inference_mode()
def load_weights(checkpoint: Checkpoint, config: EngineConfig, store: WeightStore) -> torch.device:
    """Fills `store` as `load_model` would for a single rank, and does nothing else."""
    spec, device = _read_spec(checkpoint, config), take_device(config, 0)
    dtype = choose_dtype(config, spec, device)
    try:
        build_model(_loader(checkpoint, config, device, dtype, Shard(), store)[0], spec, context=1)
    except torch.OutOfMemoryError as error:
        raise SetupError(f"{checkpoint.name} does not fit on {device}: {error}") from error
    return device


@torch.inference_mode()
def load_model(
    checkpoint: Checkpoint, config: EngineConfig, shard: Shard, store: WeightStore | None = None
) -> LoadedModel:
    """Every rank of a worker must call this. The calling thread must also run the steps."""
    started, spec = time.monotonic(), _read_spec(checkpoint, config)
    context = config.max_model_len or spec.default_context
    if context > spec.context:
        raise SetupError(f"--max-model-len {context} is beyond the model's limit of {spec.context}")
    installed()  # a broken logits processor is refused before anything is loaded
    device, store = take_device(config, shard.process), store or WeightStore()
    gpu = device.type == "cuda"

    tokens = config.max_num_batched_tokens or (8192 if gpu else 512)
    rows = min(config.max_num_seqs or (256 if gpu else 32), tokens)
    samples = rows + max(rows, MAX_CHOICES)
    dtype, fp8_kv = choose_dtype(config, spec, device), config.kv_cache_dtype == "fp8"
    rank = Rank(device, dtype, fp8_kv, kernels_for(device), shard, rows, config.block_size)
    try:
        runner, identity = _load_runner(checkpoint, spec, config, rank, store, context, samples)
        _log.info("loaded %s on %s in %.1f s", checkpoint.name, device, time.monotonic() - started)
        layout = rank.plan.cache
        useful = layout.slabs_for(2 * rows * -(-context // config.block_size), 8 * rows)
        _allocate_pool(runner, config, tokens, samples, useful, store.borrowed_bytes)
        longest = layout.longest_sequence(rank.cache.layout.num_slabs, context)
        context = fitting_context(config, context, longest)
        compile_kernels(runner, spec.vocab_size)
        can_record = shard.supports_graphs and not layout.has_recurrent_state
        if gpu and can_record and runner.supports_graphs and not config.enforce_eager:
            record_graphs(runner, tokens, samples)
    except torch.OutOfMemoryError as error:
        raise SetupError(f"{checkpoint.name} does not fit on {device}: {error}") from error

    budget = Budget(
        tokens=tokens,
        samples=samples,
        tokens_beside_decodes=tokens_beside_decodes(runner, tokens),
        attention_parity=attention_parity(spec, runner.state_specs),
        decode_steps=config.decode_steps if shard.stages == 1 else 1,
        stages=shard.stages,
    )
    speculates = config.speculate != "off" and not layout.has_recurrent_state
    is_adaptive = speculates and config.speculate == "auto"
    costs = measure_costs(runner, min(samples, tokens)) if is_adaptive else None
    _log.debug("a step with decodes takes up to %d tokens", budget.tokens_beside_decodes)
    _log.info("warmed up after %.1f s", time.monotonic() - started)
    fingerprint = tagged_digest(**identity).hex()
    head = " ".join(runner.embedding_head.identity)
    weights = tagged_digest(checkpoint=identity["target"], embedding_head=head).hex()
    return LoadedModel(runner, spec, fingerprint, weights, context, rows, budget, speculates, costs)


def _read_spec(checkpoint: Checkpoint, config: EngineConfig) -> ModelSpec:
    return load_spec(checkpoint.folder, config.model_impl, config.trust_remote_code)


def _open_weights(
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
    """With it comes what tells this checkpoint from others."""
    real = config.load_format != "dummy"
    weights = _open_weights(source.folder, config, device, dtype)
    identity = f"{source.config_digest} {weights.digest()}"
    quantization = read_quantization(read_config(source.folder), config.quantization, not real)
    if not quantizes_activations(config, device, dtype):
        quantization = quantization.weights_only()
    store.open(f"{identity} {config.weights_form}")
    options = (shard, config.kv_cache_dtype == "fp8", config.enable_expert_parallel)
    load = Loader(weights, kernels_for(device), *options, quantization=quantization, store=store)
    return load, identity


def _load_runner(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    config: EngineConfig,
    rank: Rank,
    store: WeightStore,
    context: int,
    samples: int,
) -> tuple[Runner, dict[str, str]]:
    """Also returns, by name, all that decides the KV of given tokens."""
    real = config.load_format != "dummy"
    identity = {"dtype": rank.dtype_name, "kv_dtype": config.kv_cache_dtype}
    identity["protocol"] = str(PROTOCOL_VERSION)

    if regime := spec.rope_regime(context):
        identity["rope"] = regime
    if spec.code_identity:
        identity["code"] = spec.code_identity
    if config.quantization:
        identity["quantization"] = config.quantization

    def loader(role: str, source: Checkpoint, store: WeightStore) -> Loader:
        load, identity[role] = _loader(source, config, rank.device, rank.dtype, rank.shard, store)
        if load.quantization.has_w8a8:
            identity[f"{role}_activations"] = "8 bits"
        return load

    if config.enable_lora:
        slots, most_rank = config.max_loras, config.max_lora_rank
        rank.adapters = AdapterSlots(spec, slots, most_rank, rank.device, rank.dtype)
    target = replace(loader("target", checkpoint, store), adapters=rank.adapters)
    model, drafter = build_model(target, spec, context), Drafter()
    if config.drafts_with_weights:
        draft = fetch_checkpoint(str(config.draft_model), weights=real)
        folders = (checkpoint.folder, draft.folder)
        try:
            load = loader("draft", draft, WeightStore())
            drafter = load_drafter(config, rank, load, folders, model, context)
        except SetupError as error:
            raise SetupError(f"cannot draft with {draft.name}: {error}") from error
    rank.make_state({TARGET: model.state_specs, **drafter.state_specs}, context, spec.vocab_size)
    if rank.plan.cache.has_recurrent_state and (
        config.drafts_with_weights or config.speculate == "ngram"
    ):
        raise SetupError("speculation does not work with recurrent layers: use --speculate off")
    if len(rank.plan.cache.policies) > 1:  # so that workers that group layers otherwise never pair
        identity["cache_layout"] = "2"
    open_weights = partial(_open_weights, config=config, device=rank.device, dtype=torch.float32)
    head = EmbeddingHead(checkpoint.folder, spec.hidden_size, open_weights)
    if head.refusal and not model.generates:
        raise SetupError(head.refusal)
    return Runner(rank, model, head, drafter, samples), identity


def _allocate_pool(
    runner: Runner,
    config: EngineConfig,
    tokens: int,
    samples: int,
    useful_slabs: int,
    borrowed_bytes: int,
) -> None:
    rank = runner.rank
    own_bytes = settled_bytes(rank.device)
    if rank.device.type == "cuda":
        largest = Span(rank.table.idle_row, 0, tokens, 1, (0,) * samples, is_prompt=True)
        largest.adapter = int(config.enable_lora)
        runner.launch(StepPlan([largest])).result()
    rank.cache.allocate(pool_slabs(rank, config, useful_slabs, own_bytes, borrowed_bytes))
    runner.host_cache = HostCache(rank, host_slabs(rank, config))
