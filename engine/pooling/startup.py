"""The start of one rank of an encoder: load it, and run a step of every size."""

import logging
import time
from dataclasses import dataclass

import torch

from baton.engine.config import EngineConfig
from baton.engine.execution.device import choose_dtype, take_device
from baton.engine.execution.loading import choose_context, load_encoder_weights
from baton.engine.execution.pool_size import check_fit
from baton.engine.pooling.runner import PoolingRunner, padded_sizes
from baton.engine.weights.reloader import weights_identity
from baton.models.encoder_spec import EncoderSpec
from baton.models.loading.hub import Checkpoint
from baton.models.loading.store import WeightStore
from baton.models.parallel import Shard
from baton.proto.errors import SetupError
from baton.proto.hashing import tagged_digest
from baton.proto.sampling import Pooling
from baton.proto.steps import PackedStep

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedEncoder:
    """A rank's warmed-up runner. The other fields are as in `LoadedModel`."""

    runner: PoolingRunner
    spec: EncoderSpec
    fingerprint: str
    weights: str
    context: int
    step_tokens: int  # a longer input gets a step to itself


@torch.inference_mode()
def load_encoder(
    checkpoint: Checkpoint,
    spec: EncoderSpec,
    config: EngineConfig,
    shard: Shard,
    store: WeightStore | None = None,
) -> LoadedEncoder:
    """Readies this rank. All of a worker's ranks call it, each on the thread that runs steps."""
    lacking = {
        "--pipeline-parallel-size": shard.stages > 1,
        "--enable-lora": config.enable_lora,
        "--draft-model": config.drafts_with_weights,
    }
    for flag in filter(lacking.get, lacking):
        raise SetupError(f"{flag} is not supported for an encoder")
    started, context = time.monotonic(), choose_context(config, spec)
    device, store = take_device(config, shard.process), store or WeightStore()
    check_fit(checkpoint, spec, config, device, store)
    gpu, dtype = device.type == "cuda", choose_dtype(config, spec, device)
    tokens = config.max_num_batched_tokens or (16384 if gpu else 1024)
    try:
        model, heads, identity = load_encoder_weights(
            checkpoint, spec, config, device, shard, store
        )
        runner = PoolingRunner(model, spec, heads, device)
        if gpu:
            runner.sizes = padded_sizes(max(tokens, context))
            runner.uses_graphs = shard.supports_graphs and not config.enforce_eager
        # The largest goes first, so that the rest reuse its memory.
        for size in reversed(runner.sizes or [1]):
            parts = [Pooling(task=heads.tasks[0], lengths=(1,) * size)]
            runner.launch(PackedStep(bytes(4 * size), parts)).result()
    except torch.OutOfMemoryError as error:
        raise SetupError(f"{checkpoint.name} does not fit on {device}: {error}") from error
    _log.info("loaded %s on %s in %.1f s", checkpoint.name, device, time.monotonic() - started)
    fingerprint = tagged_digest(encoder=identity, dtype=str(dtype)).hex()
    weights = weights_identity(identity, heads)
    return LoadedEncoder(runner, spec, fingerprint, weights, context, tokens)
