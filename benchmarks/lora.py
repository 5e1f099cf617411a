"""What adapters cost: steps with them against steps without, on one engine.

    python -m benchmarks.lora MODEL [--rank 16] [--profile]

MODEL is a folder or hub id of the Llama family. Its weights are random, and so are the adapters,
which change all seven projections of every layer. Requests take the adapters in turn.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.profiler import ProfilerActivity, profile

from baton.engine.adapters.cache import HeldAdapter
from baton.engine.config import EngineConfig
from baton.engine.engine import Engine
from baton.engine.execution.startup import load_model
from baton.models.loading.hub import fetch_checkpoint
from baton.models.lora.files import resolve_adapter
from baton.models.parallel import Shard
from baton.models.traits import DecoderSpec
from baton.proto.adapters import Install
from baton.proto.control import Generate
from baton.proto.sampling import Adapter, SamplingParams
from benchmarks.steps import busy_share, run_steps

ADAPTERS, CONTEXT, STEPS = 8, 1024, 60

Chosen = list[tuple[Adapter, HeldAdapter]]


def save_random(folder: Path, spec: DecoderSpec, rank: int) -> Adapter:
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}.lora_{kind}.weight": (
            torch.randn(shape, dtype=torch.bfloat16, device="cuda") / 50
        )
        for layer in range(spec.layers)
        for name, (outputs, inputs) in spec.projections(layer).items()
        for kind, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return resolve_adapter(str(folder))


def make_adapters(engine: Engine, rank: int) -> Chosen:
    store = engine.model.runner.rank.adapters
    assert engine.adapters is not None
    assert store is not None
    made, reading, installing = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(ADAPTERS):
            adapter = save_random(Path(folder), engine.model.spec, rank)
            start = time.perf_counter()
            made.append((adapter, engine.adapters.read(adapter).result()))
            read = time.perf_counter()
            with torch.inference_mode():
                store.install([Install(1, made[-1][1].factors)])
            torch.cuda.synchronize()
            reading.append(read - start)
            installing.append(time.perf_counter() - read)
    for name, seconds in ("reading", reading), ("installing", installing):
        print(f"{name} an adapter takes {statistics.median(seconds) * 1000:.0f} ms")
    return made


def start(engine: Engine, batch: int, context: int, max_tokens: int, adapters: Chosen) -> None:
    for seq in list(engine.queues):
        engine.cancel(seq.job)
    while engine.step() is not None:
        pass
    for job in range(batch):
        adapter, held = adapters[job % len(adapters)] if adapters else (None, None)
        params = SamplingParams(
            max_tokens=max_tokens, temperature=0, ignore_eos=True, adapter=adapter
        )
        prompt = random.choices(range(1, engine.model.spec.vocab_size), k=context)
        seq = engine.sequence_for(Generate(job=job, prompt=prompt, params=params))
        seq.adapter = held
        engine.submit(seq)


def decode_seconds(engine: Engine, batch: int, adapters: Chosen, show: bool) -> float:
    start(engine, batch, CONTEXT, 1000, adapters)
    while any(len(seq.tokens) == CONTEXT for seq in engine.queues):
        engine.step()
    run_steps(engine, 10)
    seconds = run_steps(engine, STEPS)
    if show:
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            run_steps(engine, 12)
        busy_share(trace, True, 13)
    return seconds


def prefill_seconds(engine: Engine, batch: int, context: int, adapters: Chosen) -> float:
    times = []
    for _ in range(3):
        start(engine, batch, context, 1, adapters)
        began = time.perf_counter()
        while engine.step() is not None:
            pass
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def report(what: str, plain: float, adapted: float) -> None:
    times = f"{plain * 1000:.2f} ms without adapters, {adapted * 1000:.2f} with"
    print(f"{what}: {times}, {adapted / plain - 1:+.1%}", flush=True)


def measure(engine: Engine, adapters: Chosen, show: bool) -> None:
    for batch in (1, 32, 128):
        plain = decode_seconds(engine, batch, [], False)
        report(f"a step of {batch}", plain, decode_seconds(engine, batch, adapters, show))
    for batch, context in ((1, 256), (1, 1024), (8, 1024)):
        plain, adapted = (prefill_seconds(engine, batch, context, each) for each in ([], adapters))
        report(f"{batch} prompts of {context} tokens", plain, adapted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--profile", action="store_true", help="show where the time goes")
    args = parser.parse_args()
    config = EngineConfig(
        device="cuda",
        load_format="dummy",
        speculate="off",
        enable_lora=True,
        max_loras=ADAPTERS,
        max_lora_rank=args.rank,
    )
    model = load_model(fetch_checkpoint(args.model, weights=False), config, Shard())
    engine = Engine(model, config, model.runner)
    print(torch.cuda.get_device_name())
    measure(engine, make_adapters(engine, args.rank), args.profile)


if __name__ == "__main__":
    main()
