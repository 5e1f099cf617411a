"""An engine in this process, driven to the end of its requests."""

import random
from collections import defaultdict
from dataclasses import dataclass, field

import pytest
import torch

from baton.engine.config import EngineConfig
from baton.engine.engine import Engine
from baton.engine.execution.startup import load_model
from baton.engine.guidance.factory import needs_guide
from baton.models.loading.hub import fetch_checkpoint
from baton.models.parallel import Shard
from baton.proto.control import Generate
from baton.proto.sampling import SamplingParams

DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    ),
]


class Late:
    """A step that never looks ended, so that the host runs ahead on a CPU as it does on a GPU."""

    def __init__(self, pending):
        self.result, self.drafts = pending.result, pending.drafts

    def ready(self):
        return False


def make_engine(model, *, ahead=True, **settings):
    defaults = {"device": "cpu", "dtype": "float32", "speculate": "off", "threads": 1}
    if settings.get("device") == "cuda":  # tests share the card, and a pool would fill it
        defaults["num_blocks"] = 2048
    config = EngineConfig(**defaults | settings)
    checkpoint = fetch_checkpoint(str(model), weights=config.load_format != "dummy")
    loaded = load_model(checkpoint, config, Shard())
    launch = loaded.runner.launch
    if ahead:
        loaded.runner.launch = lambda plan: Late(launch(plan))
    return Engine(loaded, config, loaded.runner)


def request(prompt, max_tokens=24, *, n=1, output=(), **params):
    params = SamplingParams(
        **{"temperature": 0, "ignore_eos": True} | params, max_tokens=max_tokens
    )
    return {
        "prompt": list(prompt),
        "params": params,
        "choices": tuple(range(n)),
        "output": list(output),
    }


@dataclass
class Answer:
    choices: dict = field(default_factory=lambda: defaultdict(list))
    finish: dict = field(default_factory=dict)
    logprobs: list = field(default_factory=list)  # of the first choice
    outputs: list = field(default_factory=list)

    @property
    def tokens(self):
        return self.choices[0]

    def add(self, output):
        self.outputs.append(output)
        self.choices[output.choice] += output.tokens
        self.finish[output.choice] = output.finish
        if output.choice == 0:
            self.logprobs += output.logprobs or []


def generate(engine, *requests, guides=None):
    answers = [Answer() for _ in requests]
    for job, fields in enumerate(requests):
        seq = engine.sequence_for(Generate(job=job, **fields))
        if needs_guide(seq.params):
            seq.guide = guides.make(seq.params, seq.stop_ids, fields.get("output", ()))
        engine.submit(seq)
    while (outputs := engine.step()) is not None:
        for output in outputs:
            answers[output.job].add(output)
    load = engine.load()
    assert (load.running, load.waiting, load.blocks_held) == (0, 0, 0)
    return answers


def random_prompt(length, seed):
    return random.Random(seed).choices(range(256), k=length)


def record_drafts(engine):
    """Fills the returned list with (a row's tokens, the drafts after them) as steps verify them."""
    runner, seen = engine.model.runner, []
    rows, propose = runner.rank.table.rows, runner.drafter.propose

    def recording(spans):
        propose(spans)
        known = {seq.row: seq.tokens for seq in engine.queues.running}
        for span in (span for span in spans if span.row in known):
            length, tokens = int(rows.length[span.row]), rows.tokens[span.row].tolist()
            tokens[: len(known[span.row])] = known[span.row]  # the device has only the last ones
            if span.drafts and length + span.drafts < rows.limit[span.row]:
                seen.append((tokens[:length], tokens[length : length + span.drafts]))

    runner.drafter.propose = recording
    return seen
