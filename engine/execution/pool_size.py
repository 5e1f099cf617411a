"""Checks that a rank's weights fit, and sizes its pools: the device's and the host's."""

import logging

import torch

from baton.engine.config import EngineConfig
from baton.engine.execution.rank import Rank
from baton.engine.execution.state_plan import StateSpecs
from baton.engine.memory import GB, available_bytes, check_card_fits, check_host_fits, replica_bytes
from baton.kernels.attention.shared_prefix import partials_bytes
from baton.models.loading.hub import Checkpoint
from baton.models.loading.store import WeightStore
from baton.models.spec import ModelSpec
from baton.models.state import KVSpec
from baton.proto.errors import SetupError

# What torch's allocator does not count: the CUDA context, kernels' code, graphs and libraries.
_UNCOUNTED_BYTES = 1 * GB
_CPU_POOL_BYTES = 2 * GB

_log = logging.getLogger(__name__)


def check_fit(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    config: EngineConfig,
    device: torch.device,
    store: WeightStore,
) -> None:
    """Raises SetupError, before anything is read, if this rank has no room for its weights."""
    size = replica_bytes(spec, config, checkpoint.folder, device.type == "cuda")
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device).total_memory
        check_card_fits(checkpoint.name, size, config.ranks, card)
    else:
        check_host_fits(checkpoint.name, size // config.ranks, store.loaded_bytes())


def reserved_bytes(device: torch.device) -> int:
    """The GPU memory that torch holds once its work is done and its own cache is emptied."""
    if device.type != "cuda":
        return 0
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def decode_scratch(rank: Rank, specs: StateSpecs, tokens: int) -> int:
    """What attention needs for so many decodes, which a trial step with a prompt does not show."""
    sizes = [0]
    for spec in {spec for spec in specs if isinstance(spec, KVSpec)}:
        own = rank.shard.heads(spec.num_heads, spec.num_kv_heads)
        tiling = rank.attention_tiling(len(own.query), len(own.kv))
        sizes.append(partials_bytes(tokens, tiling, len(own.kv), spec.head_dim))
    return max(sizes)


def pool_slabs(
    rank: Rank,
    config: EngineConfig,
    useful_slabs: int,
    own_bytes: int,
    borrowed_bytes: int,
    decode_bytes: int,
    tower_bytes: int = 0,
) -> int:
    """The size of the pool. Call this after the largest step has run.

    `useful_slabs` is the most that can be in use. `own_bytes` are this process's weights, and
    `borrowed_bytes` its part of the weights that it shares with other workers. `decode_bytes` is
    the scratch of the largest step without prompts. `tower_bytes` must stay free for a tower.
    """
    layout, slab_bytes = rank.plan.cache, max(rank.cache.layout.slab_bytes, 1)
    if rank.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(rank.device)
        # A step's scratch memory is needed once for eager steps, and at worst once more for graphs.
        scratch = max(torch.cuda.memory_reserved(rank.device) - own_bytes, decode_bytes)
        weight_bytes = own_bytes + borrowed_bytes
        graphs = 0 if config.enforce_eager else scratch
        share = int(total * config.gpu_memory_utilization)
        unseen = graphs + tower_bytes + _UNCOUNTED_BYTES
        room = min(share - weight_bytes - scratch, free) - unseen
        budget = (
            f"{share / GB:.1f} of the card's {total / GB:.1f} GB: "
            f"{weight_bytes / GB:.1f} for {'its part of the ' if borrowed_bytes else ''}weights, "
            f"{(scratch + unseen) / GB:.1f} for working"
        )
    else:
        available = available_bytes()
        room = min(_CPU_POOL_BYTES, available // 4, useful_slabs * slab_bytes)
        budget = f"{available / GB:.1f} GB available"

    own = layout.slabs_for_flag(config.num_blocks) if config.num_blocks else room // slab_bytes
    slabs = min(rank.shard.all_gather(own, rank.device))
    if slabs < layout.slabs_for(1, 1):
        raise SetupError(
            f"no memory is left for KV ({budget}): raise --gpu-memory-utilization, "
            "or lower --max-num-batched-tokens or --max-num-seqs"
        )
    blocks, size = int(layout.whole_blocks(slabs)), slabs * slab_bytes / GB
    tokens = f", {blocks * rank.block_size} tokens" if layout.slabs_for(1) else " of state"
    _log.info("memory: %s, %.2f GB for KV (%d blocks%s)", budget, size, blocks, tokens)
    return slabs


def host_slabs(rank: Rank, config: EngineConfig) -> int:
    slab_bytes = sum(rank.shard.all_gather(rank.cache.layout.slab_bytes, rank.device))
    return int(config.host_cache_gb * GB) // slab_bytes


def fitting_context(config: EngineConfig, context: int, pool_tokens: int) -> int:
    if context <= pool_tokens:
        return context
    problem = f"the KV pool does not hold a context of {context} tokens"
    if config.max_model_len is not None:
        raise SetupError(f"{problem}: --max-model-len {pool_tokens} would fit")
    _log.warning("%s, so the context is %d, as with --max-model-len", problem, pool_tokens)
    return pool_tokens
