"""Embeddings as a checkpoint's modules.json defines them, on random weights."""

import shutil

import numpy as np
import pytest
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from baton.proto.control import Generate
from baton.proto.errors import SetupError
from baton.proto.sampling import Pooling
from tests.engine.support import DEVICES, generate, make_engine, random_prompt, request
from tests.support.embedders import about, dense, pooled, save_embedder, through_dense

MODES = ["lasttoken", "weightedmean", "mean", "cls", "max", "mean_sqrt_len_tokens"]


def vector_of(output):
    return np.frombuffer(output.embedding, "<f4").tolist()


def embed(engine, *prompts):
    answers = generate(engine, *(request(prompt, 1, embed=True) for prompt in prompts))
    return [vector_of(answer.outputs[0]) for answer in answers]


def drop_head(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("device", DEVICES)
def test_every_mode_across_chunks_and_with_the_prompt_cached(tiny_model, tmp_path, device):
    model = save_embedder(tiny_model, tmp_path / "m", {"pooling_mode": MODES})
    engine = make_engine(model, max_num_batched_tokens=32, device=device)
    prompts = [random_prompt(length, length) for length in (1, 33, 100, 7, 64)]
    expected = [about(pooled(tiny_model, prompt, *MODES)) for prompt in prompts]
    assert embed(engine, *prompts) == expected
    beside = [request(prompts[2], 9), *(request(prompt, 1, embed=True) for prompt in prompts)]
    text, *again = generate(engine, *beside)
    assert text.outputs[0].cached_tokens == 96
    assert [vector_of(answer.outputs[0]) for answer in again] == expected


def test_a_skipped_prompt_may_fill_whole_chunks(tiny_model, tmp_path):
    model, prompt = save_embedder(tiny_model, tmp_path / "m", {}), random_prompt(80, 0)
    engine = make_engine(model, max_num_batched_tokens=32)
    (answer,) = generate(engine, request(prompt, 1, embed=True, pooling=Pooling(skipped=40)))
    total = 80 * pooled(tiny_model, prompt, "mean") - 40 * pooled(tiny_model, prompt[:40], "mean")
    assert vector_of(answer.outputs[0]) == about(total / 40)


def test_a_prompt_that_is_preempted_half_way_is_pooled_once(tiny_model, tmp_path):
    model = save_embedder(tiny_model, tmp_path / "m", {"pooling_mode": "mean"})
    engine = make_engine(model, ahead=False, max_num_batched_tokens=32)
    prompt = random_prompt(150, 0)
    engine.submit(engine.sequence_for(Generate(job=0, **request(prompt, 1, embed=True))))
    for _ in range(4):  # two chunks, each launched and read
        engine.step()
    (seq,) = engine.queues.running
    engine.queues.preempt(seq)
    (output,) = [each for outputs in iter(engine.step, None) for each in outputs]
    assert vector_of(output) == about(pooled(tiny_model, prompt, "mean"))


def test_older_switches_then_dense_and_normalize_modules(tiny_model, tmp_path):
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    switches |= {"pooling_mode_max_tokens": False, "word_embedding_dimension": 64}
    later = dense(128, 24), ("Normalize", None), dense(24, 8, "torch.nn.modules.linear.Identity")
    model, prompt = save_embedder(tiny_model, tmp_path / "m", switches, *later), [5, 6, 7]
    vector = through_dense(model / "2_Dense", pooled(tiny_model, prompt, "cls", "mean")).tanh()
    vector = through_dense(model / "4_Dense", F.normalize(vector, dim=0))
    assert embed(make_engine(model), prompt) == [about(vector)]


def test_the_last_token_alone_still_uses_the_prefix_cache(tiny_model, tmp_path):
    model = save_embedder(tiny_model, tmp_path / "m", {"pooling_mode_lasttoken": True})
    engine, prompt = make_engine(model), random_prompt(40, 0)
    for cached in (0, 32):
        (output,) = generate(engine, request(prompt, 1, embed=True))[0].outputs
        assert vector_of(output) == about(pooled(tiny_model, prompt, "lasttoken"))
        assert output.cached_tokens == cached


@pytest.mark.parametrize(
    ("pooling", "later", "named"),
    [
        ("median", [], "median"),
        ("mean", [("LSTM", {})], "LSTM"),
        ("mean", [dense(64, 8, "my.Activation")], "my.Activation"),
        ("mean", [dense(32, 8)], r"linear.weight .* is \[8, 32\], not \[8, 64\]"),
        ("mean", [("Normalize", {"module_input_name": "token_embeddings"})], "token_embeddings"),
    ],
)
def test_other_modules_are_refused_by_name(tiny_model, tmp_path, pooling, later, named):
    model = save_embedder(tiny_model, tmp_path / "m", {"pooling_mode": pooling}, *later)
    engine = make_engine(model)
    with pytest.raises(ValueError, match=named):
        embed(engine, [1, 2])
    assert len(generate(engine, request([1, 2], 2))[0].tokens) == 2
    with pytest.raises(SetupError, match=named):  # now it could serve nothing
        make_engine(drop_head(model))


def test_a_checkpoint_that_names_a_causal_lm_and_has_no_head(tiny_model, tmp_path):
    engine = make_engine(drop_head(shutil.copytree(tiny_model, tmp_path / "m")))
    assert embed(engine, [5, 6, 7]) == [about(pooled(tiny_model, [5, 6, 7], "lasttoken"))]
    with pytest.raises(ValueError, match="no output head"):
        generate(engine, request([5, 6, 7]))
