"""What requests with a grammar cost the plain requests that share their steps.

    python -m benchmarks.neighbours MODEL [--random]

Eight plain requests decode in an engine in this process, without speculation, and the gaps between
their tokens are measured. Beside them run other plain requests, or as many with a JSON schema, or
one with a grammar so ambiguous that each mask takes longer than the last. The cases take turns.

With --random the model needs only its config.json. The weights are then random, and the vocabulary
is made up, at the model's size, of the words in PyTorch's source and their beginnings.
"""

import argparse
import random
import re
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.engine.config import EngineConfig
from baton.engine.engine import Engine
from baton.engine.execution.startup import load_model
from baton.engine.guidance.factory import GuideFactory
from baton.models.loading.hub import fetch_checkpoint
from baton.models.parallel import Shard
from baton.models.spec import ModelSpec
from baton.proto.control import Generate
from baton.proto.sampling import SamplingParams

WATCHED, PROMPT_TOKENS = 8, 32
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "email": {"type": "string", "format": "email"},
    "role": {"enum": ["admin", "editor", "guest"]},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
}
PEOPLE = {
    "type": "array",
    "minItems": 200,  # so that no answer ends early
    "items": {
        "type": "object",
        "properties": PERSON,
        "required": list(PERSON),
        "additionalProperties": False,
    },
}
GRAMMARS = {
    "plain": None,
    "JSON schema": LLMatcher.grammar_from_json_schema(PEOPLE, {"whitespace_flexible": False}),
    "ambiguous": 'start: text "\\u0001"\ntext: text text | /[a-z ]/',
}


@dataclass
class Case:
    neighbours: int
    kind: str
    gaps: list[float] = field(default_factory=list)
    neighbour_tokens: int = 0


def made_up_guides(spec: ModelSpec) -> GuideFactory:
    pieces = dict.fromkeys(pre_tokenizers.ByteLevel.alphabet())
    words = re.compile(r" ?[A-Za-z]{1,14}|[0-9]{1,3}| ?[!-/:-@\[-`{-~]{1,4}| {2,16}")
    for path in sorted(Path(torch.__file__).parent.rglob("*.py")):
        for word in sorted(set(words.findall(path.read_text(errors="ignore"))) - pieces.keys()):
            spelt = word.replace(" ", "\u0120")  # as byte-level tokenizers write a space
            pieces.update(dict.fromkeys(spelt[:end] for end in range(2, len(word) + 1)))
        if len(pieces) >= spec.vocab_size:
            break
    ids = (token for token in range(spec.vocab_size) if token not in spec.eos_ids)
    vocab = dict(zip(sorted(pieces, key=len), ids, strict=False))
    ends = {f"<end {token}>": token for token in spec.eos_ids}
    tokenizer = Tokenizer(models.BPE(vocab | ends, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(ends))
    print(f"random weights, and a made-up vocabulary of {len(vocab)} tokens")
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        return GuideFactory(Path(folder), spec)


def measure(engine: Engine, guides: GuideFactory, case: Case, steps: int) -> None:
    for job in range(WATCHED + case.neighbours):
        grammar = GRAMMARS[case.kind] if job >= WATCHED else None
        params = SamplingParams(
            max_tokens=2 * steps, seed=random.getrandbits(32), ignore_eos=True, grammar=grammar
        )
        prompt = random.choices(range(engine.model.spec.vocab_size), k=PROMPT_TOKENS)
        seq = engine.sequence_for(Generate(job=job, prompt=prompt, params=params))
        seq.guide = guides.make(params, seq.stop_ids) if grammar else None
        engine.submit(seq)
    while not all(seq.started for seq in engine.queues):
        engine.step()
    times: list[float] = []
    while len(times) <= steps:
        outputs = engine.step() or []
        if any(output.job == 0 for output in outputs):  # all the watched ones share their steps
            times.append(time.perf_counter())
        if len(times) > 1:
            case.neighbour_tokens += sum(len(out.tokens) for out in outputs if out.job >= WATCHED)
    case.gaps += np.diff(times).tolist()
    for seq in list(engine.queues):
        engine.cancel(seq.job)
    while engine.step() is not None:
        pass
    while engine.failures:
        print(f"  a neighbour ({case.kind}) ended early: {engine.failures.popitem()[1]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--random", action="store_true", help="random weights and vocabulary")
    parser.add_argument("--steps", type=int, default=100, help="of each case in each round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    config = EngineConfig(
        load_format="dummy" if args.random else "auto",
        speculate="off",
        max_num_seqs=2 * WATCHED,
        max_model_len=PROMPT_TOKENS + 2 * args.steps,
    )
    checkpoint = fetch_checkpoint(args.model, weights=not args.random)
    model = load_model(checkpoint, config, Shard())
    engine, device = Engine(model, config, model.runner), model.runner.rank.device
    guides = (
        made_up_guides(model.spec) if args.random else GuideFactory(checkpoint.folder, model.spec)
    )

    random.seed(0)
    cases = [Case(count, kind) for count in (1, 8) for kind in ("plain", "JSON schema")]
    cases.append(Case(1, "ambiguous"))
    for case in cases * args.rounds:
        measure(engine, guides, case, args.steps)
        time.sleep(0.3)  # a mask may still be in the making
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU")
    print("neighbours      gap in ms: mean  median     p99     max   their tokens a step")
    for case in cases:
        gaps = 1000 * np.array(case.gaps)
        figures = "".join(f"{ms:8.2f}" for ms in (gaps.mean(), *np.percentile(gaps, [50, 99, 100])))
        pace = case.neighbour_tokens / case.neighbours / len(gaps)
        print(f"{case.neighbours} {case.kind:21}{figures}{pace:8.2f}")


if __name__ == "__main__":
    main()
