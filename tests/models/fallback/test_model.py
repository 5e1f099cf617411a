"""Models that run through the code of transformers, against transformers, on random weights."""

import logging
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from baton.engine.config import EngineConfig
from baton.kernels import backend
from baton.models.fallback.model import FallbackModel
from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.engine.support import generate, make_engine, random_prompt, request
from tests.models.fallback.support import CONFIGS, SMALL, config_of
from tests.models.quantization.formats import FORMATS, eight_bits, write
from tests.models.support import (
    assert_logprobs_match,
    assert_matches_transformers,
    edit_json,
    handed_over,
    save_random,
)
from tests.support.oracle import reference_logits, reference_model

PROMPT = random_prompt(40, 0)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def assert_matches(model, plain, **settings):
    (answer,) = generate(make_engine(model, **settings), request(PROMPT, 4, logprobs=0))
    assert_logprobs_match(plain, PROMPT, answer.tokens, [s.value for s in answer.logprobs])


def mean_error(engine, model):
    (answer,) = generate(engine, request(PROMPT, 24, logprobs=0))
    expected = reference_logits(model, PROMPT + answer.tokens).log_softmax(-1)[len(PROMPT) - 1 :]
    errors = torch.tensor([s.value for s in answer.logprobs]) - expected[range(24), answer.tokens]
    return errors.abs().mean()


@pytest.mark.parametrize("model_type", CONFIGS)
def test_logits_match_transformers(saved_type, model_type, caplog):
    caplog.set_level(logging.INFO, "baton")
    model = saved_type(model_type)
    engine = make_engine(model, model_impl="transformers", **SMALL)
    assert f"{model_type} runs through" in caplog.text
    assert_matches_transformers(engine, model)
    counted = reference_model(str(model)).num_parameters()
    assert 0.65 * counted < engine.model.spec.parameter_count < 1.35 * counted


@needs_gpu
@pytest.mark.parametrize("model_type", CONFIGS)
def test_in_cuda_graphs(saved_type, model_type):
    model = saved_type(model_type)
    engine = make_engine(model, model_impl="transformers", device="cuda", ahead=False, **SMALL)
    assert engine.model.runner.rank.graphs.buckets
    assert_matches_transformers(engine, model)


@needs_gpu
@pytest.mark.parametrize("model_type", ["olmo2", "qwen2_moe"])
def test_in_cuda_graphs_in_bfloat16(saved_type, model_type):
    model = saved_type(model_type)
    engine = make_engine(
        model, model_impl="transformers", device="cuda", dtype="bfloat16", ahead=False, **SMALL
    )
    assert engine.model.runner.rank.graphs.buckets
    assert mean_error(engine, model) < 0.1


@needs_gpu
def test_code_that_waits_for_the_gpu_runs_without_graphs(saved_type, monkeypatch):
    from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP

    forward, model = Olmo2MLP.forward, saved_type("olmo2")
    monkeypatch.setattr(Olmo2MLP, "forward", lambda self, x: forward(self, x) + 0 * bool(x.any()))
    engine = make_engine(model, model_impl="transformers", device="cuda", ahead=False, **SMALL)
    assert not engine.model.runner.rank.graphs.buckets
    assert_matches_transformers(engine, model)


@pytest.mark.parametrize("model_type", CONFIGS)
def test_nothing_around_the_kernels_passes_through_the_host(saved_type, model_type, monkeypatch):
    """What a CUDA graph cannot hold: reading a value, or making a tensor of Python's."""
    seen = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    def noted(method, *args):
        with Noting():
            return method(*args)

    # The CPU's twins of these two plan on the host.
    stubs = dict.fromkeys(("paged_attention", "mix_experts"), lambda x, *_: x.flatten(1).clone())
    kernels = replace(backend.torch_kernels(), **stubs)
    monkeypatch.setattr(backend, "cpu_kernels", lambda: kernels)
    for name in ("forward", "unembed"):
        method = partial(noted, getattr(FallbackModel, name))
        monkeypatch.setattr(FallbackModel, name, lambda *args, method=method: method(*args))
    generate(
        make_engine(saved_type(model_type), model_impl="transformers", **SMALL), request(PROMPT, 2)
    )
    assert "embedding" in seen
    assert not seen & {
        "item",
        "_local_scalar_dense",
        "is_nonzero",
        "nonzero",
        "lift_fresh",
        "equal",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "ranks"),
    [("olmo2", 2), ("exaone4", 2), ("stablelm", 2), ("cohere", 3), ("deepseek_v3", 3)],
)
def test_a_hand_over_to_more_ranks_and_then_the_prefix_cache(saved_type, model_type, ranks):
    model, first = saved_type(model_type), random_prompt(70, 0)
    prompts = [first, first[:66] + random_prompt(9, 1)]
    choices = handed_over(model, prompts, (1, ranks), "off", "--model-impl", "transformers")
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in choices] == [0, 64]
    for prompt, choice in zip(prompts, choices, strict=True):
        values = choice["logprobs"]["token_logprobs"]
        assert_logprobs_match(model, prompt, choice["token_ids"], values)


@pytest.mark.parametrize("model_type", ["olmo2", "deepseek_v3"])
def test_bfloat16_stays_near_float32(saved_type, model_type):
    model = saved_type(model_type)
    assert 0 < mean_error(make_engine(model, dtype="bfloat16", **SMALL), model) < 0.1


def test_quantised_weights(saved_type, tmp_path):
    model = saved_type("exaone4")
    assert_matches(*write(model, tmp_path / "stored", *FORMATS["gptq"]))
    assert_matches(model, write(model, tmp_path / "at load", {}, eight_bits)[1], quantization="fp8")


def test_random_weights_and_drafting(saved_type):
    model, asked = saved_type("qwen2_moe"), request(PROMPT, 12)
    drafting = {"speculate": "draft", "draft_model": str(model), "draft_tokens": 3}
    engines = [make_engine(model, load_format="dummy", **SMALL | each) for each in ({}, drafting)]
    assert generate(engines[0], asked)[0].tokens == generate(engines[1], asked)[0].tokens
    assert engines[1].load().accepted_tokens > 6


@pytest.mark.parametrize("case", ["phi3", "gemma2", "gpt_neox", "mixtral", "gpt2"])
def test_model_impl_overrides_a_family_and_is_in_the_fingerprint(saved, case):
    """Their keys are stored in another order, so the two must share no KV."""
    engine = make_engine(saved(case), model_impl="transformers", **SMALL)
    assert_matches_transformers(engine, saved(case))
    assert engine.model.fingerprint != make_engine(saved(case), **SMALL).model.fingerprint
    assert EngineConfig(model_impl="transformers").weights_form != EngineConfig().weights_form


def test_long_rope_keeps_the_servers_regime(saved):
    engine = make_engine(saved("phi3"), model_impl="transformers", max_model_len=300, **SMALL)
    assert_matches_transformers(engine, saved("phi3"), length=210)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_impl": "baton"}, "'olmo2' is not supported with --model-impl baton"),
        ({"enable_lora": True}, "--enable-lora is not supported for olmo2"),
    ],
)
def test_flags_that_do_not_go_with_it(saved_type, settings, named):
    with pytest.raises(SetupError, match=named):
        make_engine(saved_type("olmo2"), **settings)


def test_a_missing_tensor_is_refused_by_name(saved_type, tmp_path):
    edit_json(
        shutil.copytree(saved_type("olmo2"), tmp_path / "m") / "config.json", attention_bias=True
    )
    with pytest.raises(SetupError, match=r"lack model\.layers\.0\.self_attn\.q_proj\.bias"):
        make_engine(tmp_path / "m")


def test_a_checkpoint_saved_without_its_tied_head(tmp_path):
    model = save_random(tmp_path / "m", config_of("cohere"))
    file = shutil.copytree(model, tmp_path / "bare") / "model.safetensors"
    save_file({name.removeprefix("model."): each for name, each in load_file(file).items()}, file)
    assert_matches(file.parent, model, model_impl="transformers")


def test_specs_load_without_torch(saved_type):
    code = """if True:
        import pathlib, sys
        from baton.services.common.no_torch import keep_torch_out
        keep_torch_out()
        from baton.models.registry import load_spec
        print(load_spec(pathlib.Path(sys.argv[1])).weight_bytes())"""
    model = saved_type("qwen2_moe")
    printed = subprocess.check_output([sys.executable, "-c", code, model], text=True)
    assert int(printed) == load_spec(model).weight_bytes()
