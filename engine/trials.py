"""Times the steps of a few made-up requests, so that a worker knows its rates before it serves.

Steps on padding would not do: they have no context, and all their tokens go to the same experts.
"""

import logging
import random
import time
from copy import deepcopy
from dataclasses import replace

import torch

from baton.engine.config import EngineConfig
from baton.engine.engine import Engine, Executor
from baton.engine.execution.startup import LoadedModel
from baton.engine.scheduling.step_meter import TRIAL_TOKENS, StepSize, Trials
from baton.proto.control import Generate
from baton.proto.sampling import SamplingParams

DEVICES = ("cuda",)  # a CPU would take seconds, or minutes with a large model
_ROUNDS = 2  # the first may have to load kernels

_log = logging.getLogger(__name__)


def time_trials(
    model: LoadedModel, config: EngineConfig, executor: Executor
) -> list[tuple[StepSize, float]]:
    """Serves the `Trials`, and returns each step with its seconds. No other engine may be in use.

    They get an engine of their own, so that they leave nothing in the caches or the counters.
    """
    rank = model.runner.rank
    if rank.device.type not in DEVICES or not model.runner.heads.generates:
        return []
    budget, started = model.budget, time.monotonic()
    trials = Trials.of(min(budget.tokens_beside_decodes, budget.tokens), model.rows, model.context)
    budget = replace(budget, tokens=trials.step_tokens)
    model = replace(model, budget=budget, costs=deepcopy(model.costs))
    config = replace(config, enable_prefix_caching=False, host_cache_gb=0)
    engine = Engine(model, config, executor)
    params = SamplingParams(max_tokens=TRIAL_TOKENS, temperature=0, ignore_eos=True)
    rng, steps = random.Random(0), list[tuple[StepSize, float]]()
    for batch in trials.batches * _ROUNDS:
        for job, length in enumerate(batch):
            prompt = rng.choices(range(model.spec.vocab_size), k=length)
            engine.submit(engine.sequence_for(Generate(job=job, prompt=prompt, params=params)))
        while engine.step() is not None:
            if read := engine.last_read:
                steps.append((StepSize.of(read[0]), read[1]))
                engine.last_read = None
    if rank.exchange:
        with torch.inference_mode():
            rank.exchange.finish_warm_up(rank.dtype, 1)  # which clears the experts' counts
    _log.debug("timed %d trial steps in %.2f s", len(steps), time.monotonic() - started)
    return steps
