"""A model that has been given new weights in place answers as one that started with them."""

import hashlib
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.engine.config import EngineConfig
from baton.engine.weights.checkpoints import open_update
from baton.models.loading.refill import tensors_of
from baton.proto.errors import SetupError
from tests.engine.mtp_heads import PROMPTS, MtpCheckpoint
from tests.engine.support import DEVICES, generate, make_engine, random_prompt, request
from tests.models.quantization.formats import FORMATS, write
from tests.models.support import CONFIGS, config_of, edit_json, save_random
from tests.support.checkpoints import save_tiny_llama

SMALL = {"max_num_batched_tokens": 40, "num_blocks": 40, "max_num_seqs": 2}
QUICK = ("qwen3_moe", "deepseek_v3", "qwen3_next", "gpt2")
NORM, DOWN = "model.norm.weight", "model.layers.1.mlp.down_proj.weight"


def changed(model, folder, change):
    """A copy of a checkpoint, after `change(tensors)`."""
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def retrained(model, folder):
    def train(tensors):
        torch.manual_seed(1)
        for name, tensor in tensors.items():
            if tensor.is_floating_point():
                tensors[name] = tensor * (1 + 0.1 * torch.randn_like(tensor))

    return changed(model, folder, train)


def update(engine, folder, **settings):
    reloader = engine.model.reloader
    new = open_update(str(folder), reloader, EngineConfig(**settings), None)
    reloader.check(new)
    reloader.write(new)
    engine.adopt_weights()


def scores(engine):
    (answer,) = generate(engine, request(random_prompt(50, 0), 6, logprobs=0))
    return answer.tokens, [each.value for each in answer.logprobs]


def addresses(engine):
    matrices = engine.model.reloader.matrices.values()
    return [each.data_ptr() for each in tensors_of(list(matrices))]


def assert_as_fresh(old, new, device="cpu", **settings):
    settings |= SMALL | {"device": device, "ahead": device == "cpu"}
    engine, fresh = make_engine(old, **settings), make_engine(new, **settings)
    before, places = scores(engine), addresses(engine)  # this also caches the prompt
    update(engine, new, model_impl=settings.get("model_impl", "auto"))
    assert before != scores(engine) == scores(fresh)
    assert addresses(engine) == places
    ours, theirs = engine.model, fresh.model
    assert (ours.weights, ours.fingerprint) == (theirs.weights, theirs.fingerprint)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"), attention_bias=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c in QUICK else pytest.mark.slow) for c in CONFIGS]
)
def test_every_family(tmp_path, case, device):
    old = save_random(tmp_path / "old", config_of(case))
    assert_as_fresh(old, retrained(old, tmp_path / "new"), device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": "fp8"},
        {"model_impl": "transformers"},
        {"enable_lora": True},
    ],
    ids=str,
)
def test_other_ways_to_load(llama, tmp_path, settings, device):
    dtype = "bfloat16" if device == "cuda" else "float32"
    assert_as_fresh(llama, retrained(llama, tmp_path / "new"), device, dtype=dtype, **settings)


def test_a_model_that_records_its_routed_experts(tmp_path):
    old = save_random(tmp_path / "old", config_of("qwen3_moe"))
    assert_as_fresh(old, retrained(old, tmp_path / "new"), enable_return_routed_experts=True)


@pytest.mark.parametrize("name", ["awq", "fp8 by block"])
def test_quantised_checkpoints(llama, tmp_path, name):
    old, _ = write(llama, tmp_path / "a", *FORMATS[name])
    new, _ = write(retrained(llama, tmp_path / "new"), tmp_path / "b", *FORMATS[name])
    assert_as_fresh(old, new)


@pytest.mark.parametrize("device", DEVICES)
def test_a_tied_head_that_is_also_stored(tmp_path, device):
    def store_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    tied = save_tiny_llama(tmp_path / "tied", tie_word_embeddings=True)
    new = changed(retrained(tied, tmp_path / "new"), tmp_path / "stored", store_head)
    assert_as_fresh(tied, new, device, dtype="bfloat16")

    engine = make_engine(new, dtype="bfloat16", device=device, ahead=False, **SMALL)
    with pytest.raises(SetupError, match="tied"):
        update(engine, retrained(new, tmp_path / "untied"))


def test_weights_that_16_bits_held_and_no_longer_do(llama, tmp_path):
    def round_all(tensors):
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items()}

    engine = make_engine(changed(llama, tmp_path / "rounded", round_all), **SMALL)
    update(engine, llama)
    assert scores(engine) == scores(make_engine(llama, **SMALL))


@pytest.mark.slow
def test_the_mtp_head_is_replaced_too(tmp_path):
    new = MtpCheckpoint(tmp_path, "qwen3_5_text").folder
    settings = {"speculate": "mtp", "draft_tokens": 2}
    engine = make_engine(retrained(new, tmp_path / "old"), **settings)
    fresh = make_engine(new, **settings)
    update(engine, new)
    for each in (engine, fresh):
        generate(each, request(PROMPTS[0], 20))
    assert engine.load().accepted_by_position == fresh.load().accepted_by_position
    assert fresh.load().accepted_tokens > 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(DOWN), f"lack {DOWN}"),
        (lambda tensors: tensors.update({NORM: tensors[NORM][1:]}), f"{NORM} in .* is"),
        (lambda tensors: tensors.pop("lm_head.weight"), "head"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(llama, tmp_path, change, message):
    engine = make_engine(llama, enable_prefix_caching=False, **SMALL)
    before = scores(engine)
    with pytest.raises(SetupError, match=message):
        update(engine, changed(retrained(llama, tmp_path / "new"), tmp_path / "bad", change))
    assert scores(engine) == before


def test_a_buffer_that_an_update_leaves_out_is_not_reset(tmp_path):
    """`named_parameters()` has no buffers, such as a router's bias."""
    old, bias = save_random(tmp_path / "old", config_of("glm4_moe")), "e_score_correction_bias"

    def drop(tensors):
        del tensors[next(name for name in tensors if name.endswith(bias))]

    engine = make_engine(old, model_impl="transformers", **SMALL)
    with pytest.raises(SetupError, match=f"lack .*{bias}"):
        update(engine, changed(old, tmp_path / "new", drop), model_impl="transformers")


def test_only_what_a_trainer_rewrites_may_differ_in_the_config(llama, tmp_path):
    engine, new = make_engine(llama, **SMALL), retrained(llama, tmp_path / "new")
    edit_json(new / "config.json", use_cache=False, transformers_version="4.0")
    update(engine, new)
    edit_json(new / "config.json", rms_norm_eps=0.5)
    with pytest.raises(SetupError, match=r"rms_norm_eps 0\.5"):
        update(engine, new)


def test_no_file_is_written_and_one_that_changes_is_refused(llama, tmp_path):
    new = retrained(llama, tmp_path / "new")
    files = [folder / "model.safetensors" for folder in (llama, new)]
    digests = [hashlib.sha256(file.read_bytes()).digest() for file in files]
    engine = make_engine(llama, **SMALL)
    for folder in (new, llama):
        update(engine, folder)
    assert [hashlib.sha256(file.read_bytes()).digest() for file in files] == digests

    opened = open_update(str(new), engine.model.reloader, EngineConfig(), None)
    with files[1].open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    with pytest.raises(SetupError, match="changed while"):
        engine.model.reloader.check(opened)
