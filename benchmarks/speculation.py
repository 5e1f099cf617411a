"""Acceptance and speed-up of each proposer, on real weights.

    python -m benchmarks.speculation HUMANEVAL.jsonl.gz GSM8K.jsonl [--concurrency 16]

The files are OpenAI's HumanEval and GSM8K (both MIT). The copy-and-edit task asks for one of
HumanEval's solved functions back under a new name. Decoding is greedy, in an engine in this
process, with no prefix cache. Times include the prompts. Each mode has its own copy of the model,
and they take turns of a third of a second, so that a disturbance of the machine falls on all.
"""

import argparse
import gzip
import json
import time
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from baton.engine.config import EngineConfig
from baton.engine.engine import Engine
from baton.engine.execution.startup import load_model
from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.tokenizer import load_tokenizer
from baton.models.parallel import Shard
from baton.proto.control import Generate
from baton.proto.sampling import SamplingParams

# Each mode's --speculate, and whether it has the draft model.
MODES = {
    "off": ("off", False),
    "ngram": ("ngram", False),
    "auto": ("auto", False),
    "draft": ("draft", True),
    "auto-draft": ("auto", True),
}
TURN_SECONDS = 0.3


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


def load(model: str, mode: str, draft: str | None, device: str) -> Engine:
    speculate, has_draft = MODES[mode]
    config = EngineConfig(
        device=device,
        speculate=speculate,  # type: ignore[arg-type]
        draft_model=draft if has_draft else None,
        enable_prefix_caching=False,
        num_blocks=640,
        max_model_len=1024,
    )
    loaded = load_model(fetch_checkpoint(model, weights=True), config, Shard())
    return Engine(loaded, config, loaded.runner)


@dataclass
class Contestant:
    engine: Engine
    seconds: float = 0
    answers: list[list[int]] = field(default_factory=list)

    def add(self, prompt: list[int], params: SamplingParams) -> None:
        request = Generate(job=len(self.answers), prompt=prompt, params=params)
        self.engine.submit(self.engine.sequence_for(request))
        self.answers.append([])

    def take_turn(self) -> bool:
        """Steps the engine for `TURN_SECONDS`. True if it has more to do."""
        started = time.perf_counter()
        while (outputs := self.engine.step()) is not None:
            for output in outputs:
                self.answers[output.job] += output.tokens
            if time.perf_counter() - started > TURN_SECONDS:
                break
        self.seconds += time.perf_counter() - started
        return outputs is not None

    @property
    def rate(self) -> float:
        return sum(map(len, self.answers)) / self.seconds


def compare(engines: dict[str, Engine], batches: list[list[list[int]]], max_tokens: int) -> None:
    before = {name: engine.load() for name, engine in engines.items()}
    modes = {name: Contestant(engine) for name, engine in engines.items()}
    params = SamplingParams(max_tokens=max_tokens, temperature=0)
    for batch in batches:
        busy = list(modes.values())
        for mode, prompt in product(busy, batch):
            mode.add(prompt, params)
        while busy:
            busy = [mode for mode in busy if mode.take_turn()]
    for name, mode in modes.items():
        drafted = mode.engine.load().draft_tokens - before[name].draft_tokens
        accepted = mode.engine.load().accepted_tokens - before[name].accepted_tokens
        same = sum(a == b for a, b in zip(mode.answers, modes["off"].answers, strict=True))
        print(
            f"  {name:12}{mode.rate:7.1f} tokens/s {mode.rate / modes['off'].rate:5.2f}x"
            f"  {accepted:5} of {drafted:5} drafts accepted ({accepted / max(drafted, 1):4.0%})"
            f"  same text: {same} of {len(mode.answers)}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("humaneval", type=Path)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", help="also measure this draft")
    parser.add_argument("--modes", nargs="+", choices=MODES, help="beside off; default: all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--batches", type=int, default=6, help="the first ones of each task")
    parser.add_argument("--max-tokens", type=int, default=192)
    args = parser.parse_args()

    possible = [mode for mode, (_, has_draft) in MODES.items() if args.draft_model or not has_draft]
    wanted = dict.fromkeys(["off", *(args.modes or possible)])
    if lacking := [mode for mode in wanted if mode not in possible]:
        parser.error(f"--modes {lacking[0]} needs --draft-model")
    modes = {mode: load(args.model, mode, args.draft_model, args.device) for mode in wanted}
    tokenizer = load_tokenizer(fetch_checkpoint(args.model, weights=False).folder)
    size = args.concurrency
    for task, texts in tasks(args.humaneval, args.gsm8k).items():
        chats = [[{"role": "user", "content": text}] for text in texts[: size * args.batches]]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        print(f"{task}, {len(prompts)} prompts, {size} at a time")
        compare(
            modes, [prompts[at : at + size] for at in range(0, len(prompts), size)], args.max_tokens
        )


if __name__ == "__main__":
    main()
