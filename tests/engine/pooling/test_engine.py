"""Encoders against transformers, on random weights, and how their jobs share steps."""

import itertools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.engine.config import EngineConfig
from baton.engine.execution import loading
from baton.engine.pooling.engine import PoolingEngine
from baton.engine.pooling.runner import padded_sizes
from baton.engine.pooling.startup import load_encoder
from baton.kernels.backend import triton_kernels
from baton.models.families.encoders import ENCODERS
from baton.models.loading.hub import fetch_checkpoint
from baton.models.parallel import Shard
from baton.models.registry import load_spec
from baton.proto.control import Generate
from baton.proto.errors import SetupError
from baton.proto.sampling import Pooling, SamplingParams
from tests.engine.support import DEVICES, Late, random_prompt
from tests.models.support import edit_json
from tests.support.embedders import save_embedder
from tests.support.encoders import CASES, CONTEXT, reference, save_encoder

# One has the id that is padding to RoBERTa, which moves the positions after it.
INPUTS = [random_prompt(n, n) for n in (1, 150, 7, CONTEXT, 33)] + [[9, 8, 1, 7, 1, 6]]
SEQUENCE, TOKEN = "ForSequenceClassification", "ForTokenClassification"


def make_engine(model, **settings):
    defaults = {"device": "cpu", "dtype": "float32", "threads": 1, "max_num_batched_tokens": 192}
    checkpoint, config = fetch_checkpoint(str(model), weights=True), defaults | settings
    loaded = load_encoder(checkpoint, load_spec(model), EngineConfig(**config), Shard())
    return PoolingEngine(loaded, loaded.runner)


def submit(engine, job, inputs, task="embed", priority=0, **pooling):
    pooling = Pooling(**{"task": task, "lengths": tuple(map(len, inputs))} | pooling)
    params = SamplingParams(max_tokens=1, embed=True, pooling=pooling, priority=priority)
    request = Generate(job=job, prompt=list(itertools.chain(*inputs)), params=params)
    engine.submit(engine.sequence_for(request))


def finish(engine):
    """Each job's values, in the order in which the jobs ended."""
    outputs = itertools.chain(*iter(engine.step, None))
    return {each.job: torch.tensor(np.frombuffer(each.embedding, "<f4")) for each in outputs}


def assert_values(actual, vectors, tolerance=2e-4):
    expected = torch.cat([each.flatten() for each in vectors])
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"))


def test_every_family_has_a_case():
    assert {case.split()[0] for case in CASES} == set(ENCODERS)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("head", "task"), [("", "token_embed"), (SEQUENCE, "classify"), (TOKEN, "token_classify")]
)
def test_a_family_matches_transformers(tmp_path, case, head, task, device):
    model = save_encoder(tmp_path, case, head, num_labels=3)
    engine = make_engine(model, device=device)
    submit(engine, 0, INPUTS, task)
    assert_values(finish(engine)[0], [reference(model, ids, head) for ids in INPUTS])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["bert", "modernbert", "mpnet"])
def test_in_16_bits_as_a_gpu_runs_it(tmp_path, case, device):
    model = save_encoder(tmp_path, case, "ForMaskedLM")
    engine = make_engine(model, device=device, dtype="auto" if device == "cuda" else "float16")
    submit(engine, 0, INPUTS)
    assert_values(finish(engine)[0], [reference(model, ids)[0] for ids in INPUTS], 3e-2)


@pytest.mark.parametrize("device", DEVICES)
def test_tasks_pairs_and_skipped_prompts_share_steps(bert, tmp_path, device):
    modes = ["mean", "max", "cls", "weightedmean", "lasttoken"]
    engine = make_engine(
        save_embedder(bert, tmp_path / "m", {"pooling_mode": modes}), device=device
    )
    short = [random_prompt(length, length) for length in (5, 9, 4)]
    submit(engine, 0, short, skipped=2)
    submit(engine, 1, short, "token_embed", first_texts=(2, 9, 1))
    submit(engine, 2, INPUTS)
    values = finish(engine)

    def pooled(ids, skipped):
        states, weights = reference(bert, ids)[skipped:], torch.arange(skipped, len(ids)) + 1.0
        weighted = weights @ states / weights.sum()
        return torch.cat((states.mean(0), states.amax(0), states[0], weighted, states[-1]))

    assert_values(values[0], [pooled(ids, 2) for ids in short])
    types = [[0] * 2 + [1] * 3, [0] * 9, [0] + [1] * 3]
    assert_values(values[1], map(reference, [bert] * 3, short, [""] * 3, types))
    assert_values(values[2], [pooled(ids, 0) for ids in INPUTS])


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the kernels there")
@pytest.mark.parametrize("case", ["modernbert", "mpnet"])
def test_padded_steps_in_tritons_interpreter(tmp_path, monkeypatch, case):
    pytest.importorskip("triton")
    monkeypatch.setattr(loading, "choose_kernels", lambda *_: triton_kernels())
    engine = make_engine(model := save_encoder(tmp_path, case, num_hidden_layers=2))
    engine.model.runner.sizes = padded_sizes(CONTEXT)
    submit(engine, 0, inputs := [INPUTS[2], INPUTS[4]], "token_embed")
    assert_values(finish(engine)[0], [reference(model, ids) for ids in inputs])


def test_jobs_are_batched_ordered_by_priority_and_cancelled(bert):
    engine, steps = make_engine(bert), []
    launch = engine.model.runner.launch

    def counted(step):
        steps.append(len(step.tokens) // 4)
        pending = launch(step)
        pending.drafts = None
        return Late(pending)

    engine.model.runner.launch = counted
    inputs = [random_prompt(60, seed) for seed in range(4)]
    for job, own in enumerate([inputs[:1], inputs, inputs[1:2], inputs[2:3]]):
        submit(engine, job, own)
    submit(engine, 4, inputs[3:], priority=-1)
    engine.cancel(3)
    engine.step()
    engine.cancel(1)  # one of its inputs is in flight
    values = finish(engine)
    assert (list(values), steps) == ([4, 0, 2], [180, 60])
    assert_values(values[2], [reference(bert, inputs[1])[0]])
    assert (engine.packs, engine.load().queued_tokens, engine.load().prefill_tokens) == ({}, 0, 240)


@pytest.mark.parametrize(
    ("inputs", "fields", "words"),
    [
        ([[5] * (CONTEXT + 1)], {}, "maximum context length"),
        ([[258]], {}, "outside the vocabulary"),
        ([[5, 6]], {"lengths": (1,)}, "lengths"),
        ([[5, 6]], {"first_texts": (1, 1)}, "lengths"),
        ([[5, 6], [7]], {"skipped": 1}, "no token to pool"),
        ([[5]], {"task": "classify"}, "cannot classify. It can: embed, token_embed"),
    ],
)
def test_a_bad_job_is_refused(bert, inputs, fields, words):
    with pytest.raises(ValueError, match=words):
        submit(make_engine(bert), 0, inputs, **fields)


def test_the_first_checkpoints_names_for_norms(bert, tmp_path):
    model = save_encoder(tmp_path)
    names = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    tensors = load_file(model / "model.safetensors")
    for new, old in names.items():
        tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    save_file(tensors, model / "model.safetensors")
    submit(engine := make_engine(model), 0, INPUTS[:3])
    assert_values(finish(engine)[0], [reference(bert, ids)[0] for ids in INPUTS[:3]])


@pytest.mark.parametrize(
    ("config", "settings", "words"),
    [
        ({"position_embedding_type": "relative_key"}, {}, "relative_key"),
        ({"architectures": ["BertForQuestionAnswering"]}, {}, "BertForQuestionAnswering"),
        ({"architectures": ["BertForSequenceClassification"]}, {}, "lack bert.pooler"),
        ({}, {"enable_lora": True}, "--enable-lora"),
        ({}, {"max_model_len": CONTEXT + 1}, "beyond the model's limit"),
    ],
)
def test_what_cannot_be_served_stops_the_start(tmp_path, config, settings, words):
    edit_json(save_encoder(tmp_path) / "config.json", **config)
    with pytest.raises(SetupError, match=words):
        make_engine(tmp_path, **settings)
