"""Acceptance and speed-up of each proposer, on real weights.

    python -m benchmarks.speculation HUMANEVAL.jsonl.gz GSM8K.jsonl [--concurrency 16]

The files are OpenAI's HumanEval and GSM8K (both MIT). The copy-and-edit task asks for one of
HumanEval's solved functions back under a new name. Decoding is greedy, in an engine in this
process, with no prefix cache. Times include the prompts. The modes take turns on each batch, so
that a disturbance of the machine falls on all of them.
"""

import argparse
import gzip
import json
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from transformers import AutoTokenizer

from baton.engine.config import EngineConfig
from baton.engine.engine import Engine
from baton.engine.startup import load_model
from baton.models.hub import fetch_checkpoint
from baton.models.parallel import Shard
from baton.proto.control import Generate
from baton.proto.sampling import SamplingParams


def read_rows(path: Path) -> list[dict[str, str]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        return [json.loads(line) for line in file if line.strip()]


def tasks(humaneval: Path, gsm8k: Path) -> dict[str, list[str]]:
    code = read_rows(humaneval)
    return {
        "HumanEval": [f"Complete this function.\n```python\n{row['prompt']}```" for row in code],
        "GSM8K": [row["question"] for row in read_rows(gsm8k)],
        "copy-and-edit": [
            f"```python\n{row['prompt'].strip()}\n{row['canonical_solution']}```\n"
            f"Repeat this code exactly, with its docstring, but rename `{row['entry_point']}` "
            "to `solve`."
            for row in code
        ],
    }


def engines(model: str, draft: str | None, device: str) -> dict[str, Engine]:
    checkpoint, built = fetch_checkpoint(model, weights=True), {}
    families = [(None, {"off": "off", "ngram": "ngram", "auto": "auto"})]
    families += [(draft, {"draft": "draft", "auto with draft": "auto"})] if draft else []
    for draft_model, modes in families:
        config = EngineConfig(device=device, draft_model=draft_model, enable_prefix_caching=False)
        loaded = load_model(
            checkpoint, replace(config, num_blocks=1024, max_model_len=1024), Shard()
        )
        for name, mode in modes.items():  # they share the weights, and run one at a time
            own = loaded if mode == "auto" else replace(loaded, costs=None)
            built[name] = Engine(own, replace(config, speculate=mode), loaded.runner)
    return built


def run(engine: Engine, prompts: list[list[int]], max_tokens: int) -> tuple[list[list[int]], float]:
    params, started = SamplingParams(max_tokens=max_tokens, temperature=0), time.perf_counter()
    answers: list[list[int]] = [[] for _ in prompts]
    for job, prompt in enumerate(prompts):
        engine.roster.add(engine.sequence_for(Generate(job=job, prompt=prompt, params=params)))
    while (outputs := engine.advance()) is not None:
        for output in outputs:
            answers[output.job] += output.tokens
    return answers, time.perf_counter() - started


def compare(modes: dict[str, Engine], batches: list[list[list[int]]], max_tokens: int) -> None:
    before = {name: engine.load() for name, engine in modes.items()}
    seconds: dict[str, float] = defaultdict(float)
    answers: dict[str, list[list[int]]] = defaultdict(list)
    for turn, batch in enumerate(batches):
        for name in list(modes)[:: -1 if turn % 2 else 1]:
            tokens, taken = run(modes[name], batch, max_tokens)
            answers[name] += tokens
            seconds[name] += taken
    rates = {name: sum(map(len, answers[name])) / seconds[name] for name in modes}
    for name, engine in modes.items():
        drafted = engine.load().draft_tokens - before[name].draft_tokens
        accepted = engine.load().accepted_tokens - before[name].accepted_tokens
        same = sum(a == b for a, b in zip(answers[name], answers["off"], strict=True))
        print(
            f"  {name:16}{rates[name]:7.1f} tokens/s {rates[name] / rates['off']:5.2f}x"
            f"  {accepted:5} of {drafted:5} drafts accepted ({accepted / max(drafted, 1):4.0%})"
            f"  same text: {same} of {len(answers[name])}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("humaneval", type=Path)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", help="also measure this draft")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--batches", type=int, default=6, help="the first ones of each task")
    parser.add_argument("--max-tokens", type=int, default=192)
    args = parser.parse_args()

    modes = engines(args.model, args.draft_model, args.device)
    tokenizer, size = AutoTokenizer.from_pretrained(args.model), args.concurrency
    for task, texts in tasks(args.humaneval, args.gsm8k).items():
        chats = [[{"role": "user", "content": text}] for text in texts[: size * args.batches]]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        print(f"{task}, {len(prompts)} prompts, {size} at a time")
        compare(
            modes, [prompts[at : at + size] for at in range(0, len(prompts), size)], args.max_tokens
        )


if __name__ == "__main__":
    main()
