"""The start of one rank, in order: load the model, size the pool, warm up, and time steps."""

import logging
import time
from dataclasses import dataclass, replace

import torch

from baton.engine.cache.layout import CacheLayout
from baton.engine.config import EngineConfig
from baton.engine.execution.device import choose_dtype, choose_kernels, take_device
from baton.engine.execution.host_cache import HostCache
from baton.engine.execution.loading import choose_context, load_runner, read_spec
from baton.engine.execution.pool_size import (
    check_fit,
    decode_scratch,
    fitting_context,
    host_slabs,
    pool_slabs,
    reserved_bytes,
)
from baton.engine.execution.rank import Rank
from baton.engine.execution.runner import Runner
from baton.engine.execution.timing import attention_parity, measure_costs, time_prompt
from baton.engine.execution.warmup import compile_kernels, record_graphs
from baton.engine.guidance.processors import installed
from baton.engine.scheduling.budget import TOKEN_UNIT, Budget, usual_step
from baton.engine.speculation.costs import StepCosts
from baton.engine.weights.reloader import Reloader
from baton.models.loading.hub import Checkpoint
from baton.models.loading.store import WeightStore
from baton.models.parallel import Shard
from baton.models.spec import ModelSpec
from baton.proto.errors import SetupError
from baton.proto.sampling import MAX_CHOICES
from baton.proto.steps import Span, StepPlan

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    """A rank's warmed-up runner, and the facts that the engine and the router need."""

    runner: Runner
    spec: ModelSpec
    fingerprint: str  # of all that decides the KV of given tokens
    weights: str  # the checkpoint's identity, whatever the ranks, the types and the draft
    context: int
    rows: int
    budget: Budget
    speculates: bool
    costs: StepCosts | None  # measured only where they decide how much to draft
    reloader: Reloader


@torch.inference_mode()
def load_model(
    checkpoint: Checkpoint, config: EngineConfig, shard: Shard, store: WeightStore | None = None
) -> LoadedModel:
    """Readies this rank. All of a worker's ranks call it, each on the thread that runs steps."""
    started, spec = time.monotonic(), read_spec(checkpoint, config)
    context = choose_context(config, spec)
    installed()  # a broken logits processor is refused before anything is loaded
    device, store = take_device(config, shard.process), store or WeightStore()
    gpu = device.type == "cuda"
    check_fit(checkpoint, spec, config, device, store)

    tokens = config.max_num_batched_tokens or (8192 if gpu else 512)
    rows = min(config.max_num_seqs or (256 if gpu else 32), tokens)
    samples = rows + max(rows, MAX_CHOICES)
    dtype, fp8_kv = choose_dtype(config, spec, device), config.kv_cache_dtype == "fp8"
    shard = replace(shard, sums_in_order=config.deterministic)
    rank = Rank(
        device, dtype, fp8_kv, choose_kernels(config, device), shard, rows, config.block_size
    )
    try:
        runner, reloader = load_runner(checkpoint, spec, config, rank, store, context, samples)
        _log.info("loaded %s on %s in %.1f s", checkpoint.name, device, time.monotonic() - started)
        layout = rank.plan.cache
        speculates = _speculates(config, layout)
        useful = layout.slabs_for(2 * rows * -(-context // config.block_size), 8 * rows)
        _allocate_pool(runner, config, tokens, samples, useful, store)
        longest = layout.longest_sequence(rank.cache.layout.num_slabs, context)
        context = fitting_context(config, context, longest)
        compile_kernels(runner, spec.vocab_size)
        if gpu and rank.supports_graphs and runner.supports_graphs and not config.enforce_eager:
            record_graphs(runner, tokens, samples)
    except torch.OutOfMemoryError as error:
        raise SetupError(f"{checkpoint.name} does not fit on {device}: {error}") from error

    full_step = time_prompt(runner, tokens) if gpu else 0
    budget = Budget(
        tokens=tokens,
        samples=samples,
        tokens_beside_decodes=usual_step(tokens / full_step) if gpu else TOKEN_UNIT,
        attention_parity=attention_parity(spec, runner.state_specs),
        full_prompt_step=full_step,
        decode_steps=config.decode_steps if shard.stages == 1 else 1,
        stages=shard.stages,
        keeps_runs_whole=bool(runner.towers and runner.towers.spec.is_bidirectional),
    )
    is_adaptive = speculates and config.speculate == "auto"
    # Beyond a few tokens a CPU's time is proportional, and a large model takes a minute to time.
    timed = samples if gpu or spec.active_parameter_count < 10**9 else 8
    costs = measure_costs(runner, min(timed, tokens)) if is_adaptive else None
    if rank.exchange:
        rank.exchange.finish_warm_up(dtype, tokens)
    _log.debug("a step with decodes takes up to %d tokens", budget.tokens_beside_decodes)
    _log.info("warmed up after %.1f s", time.monotonic() - started)
    identity = reloader.fingerprint, reloader.weights
    return LoadedModel(runner, spec, *identity, context, rows, budget, speculates, costs, reloader)


def _speculates(config: EngineConfig, layout: CacheLayout) -> bool:
    if not layout.has_recurrent_state or config.pipeline_parallel_size == 1:
        return config.speculate != "off"
    if config.speculate not in ("off", "auto"):  # see `Records`
        raise SetupError("recurrent layers take no drafts under --pipeline-parallel-size")
    return False


def _allocate_pool(
    runner: Runner,
    config: EngineConfig,
    tokens: int,
    samples: int,
    useful_slabs: int,
    store: WeightStore,
) -> None:
    """Runs the largest step on a GPU, to see how much memory it leaves for the pool."""
    rank = runner.rank
    own_bytes = reserved_bytes(rank.device)
    if rank.device.type == "cuda":
        largest = Span(rank.table.idle_row, 0, tokens, 1, (0,) * samples, is_prompt=True)
        largest.adapter = int(config.enable_lora)
        runner.launch(StepPlan([largest])).result()
    spare = runner.towers.spare_bytes if runner.towers else 0
    decoding = decode_scratch(rank, runner.state_specs, min(samples, tokens))
    slabs = pool_slabs(rank, config, useful_slabs, own_bytes, store.borrowed_bytes, decoding, spare)
    rank.cache.allocate(slabs, store.pool_allocator)
    runner.host_cache = HostCache(rank, host_slabs(rank, config))
