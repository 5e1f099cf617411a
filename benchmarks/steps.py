"""The cost of a decode step with and without drafts, and how long the GPU idles between steps.

    python -m benchmarks.steps MODEL [--profile]

MODEL is a folder or hub id; its weights are random. Steps go through the real scheduler. The
drafts are made up and always wrong, so this says nothing about acceptance or speed-up.
"""

import argparse
import random
import time
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from baton.engine.config import EngineConfig
from baton.engine.engine import Engine
from baton.engine.execution.startup import load_model
from baton.engine.scheduling.sequence import Sequence
from baton.engine.speculation.policy import Speculator
from baton.engine.speculation.proposer import Offer, Proposer
from baton.models.loading.hub import fetch_checkpoint
from baton.models.parallel import Shard
from baton.proto.control import Generate
from baton.proto.sampling import SamplingParams

CONTEXT, STEPS = 1024, 60


class WrongDrafts(Proposer):
    def __init__(self, drafts: int) -> None:
        self.most_drafts = drafts

    def offer(self, seq: Sequence, count: int, steps: int) -> Offer:
        return Offer(count, 0, [0] * 2 * (count + 1))


def add(engine: Engine, job: int, context: int, max_tokens: int, temperature: float) -> Sequence:
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_p=0.9, ignore_eos=True
    )
    prompt = random.choices(range(1, engine.model.spec.vocab_size), k=context)
    engine.submit(seq := engine.sequence_for(Generate(job=job, prompt=prompt, params=params)))
    return seq


def start(engine: Engine, batch: int, context: int, max_tokens: int, temperature: float) -> None:
    for seq in list(engine.queues):
        engine.cancel(seq.job)
    for job in range(batch):
        add(engine, job, context, max_tokens, temperature)


def run_steps(engine: Engine, steps: int) -> float:
    """Seconds from one step's tokens to the next one's."""
    ends: list[float] = []
    while len(ends) <= steps:
        if engine.step():
            ends.append(time.perf_counter())
    return (ends[-1] - ends[0]) / steps


def busy_share(trace: profile, show: bool, steps: int) -> float:
    """The share of the time from the first kernel to the last in which any kernel or copy ran."""
    work = [e for e in trace.events() or [] if e.device_type == torch.autograd.DeviceType.CUDA]
    work.sort(key=lambda event: event.time_range.start)
    busy: Counter[str] = Counter()
    end = work[0].time_range.start
    for event in work:  # kernels overlap, so each counts from the end of the one before
        busy[event.name[:60]] += max(event.time_range.end - max(event.time_range.start, end), 0)
        end = max(end, event.time_range.end)
    for name, microseconds in busy.most_common(12 * show):
        print(f"    {microseconds / steps / 1000:8.3f} ms  {name}")
    return float(busy.total() / (end - work[0].time_range.start))


def measure_decode(
    engine: Engine, batch: int, context: int, drafts: int, temperature: float, show: bool
) -> float:
    engine.scheduler.speculator = Speculator(Proposer())
    start(engine, batch, context, 1000, temperature)
    while any(len(seq.tokens) == context for seq in engine.queues):
        engine.step()
    run_steps(engine, 10)
    engine.scheduler.speculator = Speculator(WrongDrafts(drafts))
    run_steps(engine, 10)
    seconds = run_steps(engine, STEPS)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run_steps(engine, 12)
    print(f"batch {batch}, context {context}, {drafts} drafts, temperature {temperature}:")
    idle = 1 - busy_share(trace, show, 13)
    print(f"  {seconds * 1000:.3f} ms a step, GPU idle {idle:.1%}", flush=True)
    return seconds


def profile_prefill(engine: Engine, batch: int, context: int) -> None:
    start(engine, batch, context, 1, 0)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        while engine.step() is not None:
            pass
    print(f"{batch} prompts of {context} tokens:")
    print(f"  GPU idle {1 - busy_share(trace, True, 1):.1%}", flush=True)


def profile_prompt_beside(engine: Engine, context: int) -> None:
    """Profiles the steps of one long prompt, beside the sequences that are decoding."""
    decodes, steps = len(engine.queues.running), 0
    prompt = add(engine, decodes, context, 1, 0)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        while not prompt.done:
            steps += bool(engine.step())
    print(f"each of {steps} steps, for a prompt of {context} tokens beside {decodes} decodes:")
    print(f"  GPU idle {1 - busy_share(trace, True, steps):.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--profile", action="store_true", help="show where the time goes")
    args = parser.parse_args()
    config = EngineConfig(device="cuda", load_format="dummy", speculate="off")
    model = load_model(fetch_checkpoint(args.model, weights=False), config, Shard())
    engine = Engine(model, config, model.runner)
    print(torch.cuda.get_device_name())
    for batch in (1, 16):
        plain, verifying = (
            measure_decode(engine, batch, CONTEXT, drafts, 0, args.profile) for drafts in (0, 4)
        )
        print(f"verifying 4 drafts at batch {batch} costs {verifying / plain:.3f} plain steps")
    if args.profile:
        for temperature in (0, 1):
            measure_decode(engine, 64, 2 * CONTEXT, 0, temperature, True)
        measure_decode(engine, 256, CONTEXT, 0, 0, True)
        measure_decode(engine, 32, 2 * CONTEXT, 0, 0, False)
        profile_prompt_beside(engine, 8192)
        for batch, context in ((1, 1024), (8, 2048), (1, 16384)):
            profile_prefill(engine, batch, context)


if __name__ == "__main__":
    main()
