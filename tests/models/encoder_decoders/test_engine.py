"""Cross-attention in one engine: chunks, choices, the prefix cache, preemption and padding."""

import pytest
import torch

from baton.engine.execution.graphs import Graphs, bucket_sizes, prompt_bucket_sizes
from baton.models.towers.processor import as_wire
from baton.proto.control import Generate
from baton.proto.errors import SetupError
from baton.proto.media import TowerInputs
from baton.services.gateway.prompt.encoder_input import encoder_input, load_encoder_prompts
from tests.engine.support import DEVICES, Answer, make_engine, random_prompt, request
from tests.models.encoder_decoders.support import (
    WHISPER,
    assert_greedy,
    noise,
    reference_logprobs,
    spectrogram,
)

SMALL = {"max_num_batched_tokens": 40, "max_num_seqs": 4, "max_model_len": 144}
slow = pytest.mark.slow


class Asked:
    """One input of the encoder, as the engine and as transformers take it."""

    def __init__(self, folder, case, seed, length):
        if case == "whisper":
            samples = noise(seed, 300 * length)
            self.media = encoder_input("audio", TowerInputs(as_wire({"samples": samples})), 100, "")
            self.tokens = [WHISPER["startoftranscript"]] * (self.media.items[0].num_rows + 1)
            self.inputs = {"input_features": spectrogram(samples).input_features}
        else:
            source = random_prompt(length, seed)
            self.tokens, self.media, _ = load_encoder_prompts(folder).arrange("", source, None, "")
            self.inputs = {"input_ids": torch.tensor([source])}
        self.start = self.tokens[self.media.items[0].num_rows :]


def generate(engine, *asked, max_tokens=24, **params):
    answers = [Answer() for _ in asked]
    for job, each in enumerate(asked):
        fields = request(each.tokens, max_tokens, logprobs=0, **params)
        job = Generate(job=job, media=each.media.items, **fields)
        engine.submit(engine.sequence_for(job, each.media.inputs))
    while (outputs := engine.step()) is not None:
        for output in outputs:
            answers[output.job].add(output)
    assert (engine.failures, engine.load().blocks_held) == ({}, 0)
    return answers


def check(engine, folder, asked, device="cpu"):
    answers = generate(engine, *asked)
    for each, answer in zip(asked, answers, strict=True):
        values = [score.value for score in answer.logprobs]
        assert_greedy(folder, each.start, answer.tokens, values, device, **each.inputs)
    return [answer.outputs[0].cached_tokens for answer in answers]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "case", ["t5", *(pytest.param(each, marks=slow) for each in ("t5 gated", "bart", "whisper"))]
)
def test_an_input_is_encoded_once_and_never_taken_for_another(case_folder, case, device):
    folder = case_folder(case)
    engine = make_engine(folder, device=device, speculate="ngram", **SMALL)
    asked = [Asked(folder, case, seed, length) for seed, length in enumerate((70, 5, 32))]
    assert check(engine, folder, asked, device) == [0, 0, 0]

    twin = Asked(folder, case, 9, 70)
    assert twin.tokens == asked[0].tokens
    cached = check(engine, folder, [twin, asked[0]], device)
    assert cached == [0, twin.media.items[0].num_rows]

    fresh, computed = Asked(folder, case, 10, 50), engine.load().prefill_tokens
    (answer,) = generate(engine, fresh, n=3, temperature=1, seed=1)
    assert engine.load().prefill_tokens - computed == len(fresh.tokens)
    assert engine.load().tower_runs == 5
    assert len({tuple(tokens) for tokens in answer.choices.values()}) == 3
    for output in answer.outputs:
        tokens = answer.choices[output.choice][: output.position + 1]
        expected = reference_logprobs(folder, fresh.start, tokens, **fresh.inputs)[-1, tokens[-1]]
        assert output.logprobs[0].value == pytest.approx(expected.item(), abs=5e-3)


@slow
def test_preemption_under_the_padding_of_graphs(case_folder, monkeypatch):
    monkeypatch.setattr(Graphs, "stage", lambda self, function: function)
    folder = case_folder("bart")
    engine = make_engine(folder, num_blocks=9, **SMALL)
    graphs = engine.model.runner.rank.graphs
    graphs.buckets, graphs.prompt_buckets = bucket_sizes(8), prompt_bucket_sizes(40)
    monkeypatch.setattr("baton.engine.scheduling.queues.GROWTH_BLOCKS", 0)
    check(engine, folder, [Asked(folder, "bart", seed, 20) for seed in range(4)])
    assert engine.load().preemptions


@slow
@pytest.mark.parametrize("flag", ["enable_lora", "draft_model"])
def test_what_cross_attention_lacks_is_refused(case_folder, tiny_model, flag):
    value = True if flag == "enable_lora" else str(tiny_model)
    with pytest.raises(SetupError, match=f"--{flag.replace('_', '-')} is not supported"):
        make_engine(case_folder("t5"), speculate="auto", **{flag: value})
