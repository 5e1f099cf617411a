"""Gemma 4 in other forms than those that every family is tested in."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from baton.engine.execution.state_plan import TARGET
from baton.models.gemma4 import _stage_layers
from baton.models.parallel import Shard
from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.engine.support import DEVICES, generate, make_engine, random_prompt, request
from tests.models.cases import COMMON, GATED, WINDOW
from tests.models.quantization.formats import eight_bits, write
from tests.models.support import (
    CONFIGS,
    assert_logprobs_match,
    assert_matches_transformers,
    config_of,
    edit_json,
    prompt_logprobs,
    save_random,
)
from tests.services.worker.support import complete, growth, pair
from tests.support.oracle import greedy_tokens, reference_model

SHARED, EXPERTS = "gemma4_text", "gemma4_text experts"
SMALL = {"max_num_batched_tokens": 40, "num_blocks": 40, "max_num_seqs": 2}


def test_shared_kv_is_stored_once_and_its_readers_see_only_a_prompts_last_token(saved, monkeypatch):
    runner = (engine := make_engine(saved(SHARED), **SMALL)).model.runner
    assert [each.layers for each in runner.rank.plan.layer_sets[TARGET]] == [(0, 2), (1, 3)]
    layer, rows = runner._model._own_layers[4], []
    mlp = layer._mlp.partial
    monkeypatch.setattr(layer._mlp, "partial", lambda x, *a: rows.append(len(x)) or mlp(x, *a))
    generate(engine, request(random_prompt(100, 0), 1))
    assert rows == [1]


def test_choices_share_a_prompt_and_a_draft_head_gets_the_inputs_of_layers(saved):
    model, prompt, seen = saved(SHARED), random_prompt(30, 0), []
    engine = make_engine(model, enable_prefix_caching=False)
    (answer,) = generate(engine, request(prompt, 3, n=2))
    assert answer.choices[0] == answer.choices[1] == greedy_tokens(model, prompt, 3)

    drafter = engine.model.runner.drafter
    drafter.taps, drafter.observe = (1, 5), lambda slots, final, tapped: seen.extend(tapped)
    generate(engine, request(prompt, 1))
    with torch.inference_mode():
        output = reference_model(str(model))(torch.tensor([prompt]), output_hidden_states=True)
    expected = [output.hidden_states[layer][0] for layer in drafter.taps]
    torch.testing.assert_close(seen, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_gemma_3n_without_towers_runs_through_transformers(tmp_path):
    sizes = ("layer_types", "num_hidden_layers", "num_kv_shared_layers", "head_dim")
    sizes += ("hidden_size_per_layer_input", "vocab_size_per_layer_input")
    fields = COMMON | GATED | WINDOW | {name: CONFIGS[SHARED][name] for name in sizes}
    fields |= {"laurel_rank": 8, "activation_sparsity_pattern": [0.95, *[0.0] * 5]}
    config = AutoConfig.for_model("gemma3n_text", **fields)
    model = save_random(tmp_path, config)
    assert_matches_transformers(make_engine(model, **SMALL), model)


@pytest.mark.slow
def test_beside_towers_with_the_published_keys_and_unused_tensors(tmp_path):
    text = config_of(SHARED).to_dict()
    model = save_random(tmp_path, AutoConfig.for_model("gemma4", text_config=text))
    del text["per_layer_config"]
    edit_json(model / "config.json", text_config=text | {"global_head_dim": 32})
    stored, unused = (
        load_file(model / "model.safetensors"),
        "model.language_model.layers.5.self_attn",
    )
    assert f"{unused}.q_proj.weight" in stored
    stored[f"{unused}.k_proj.weight"] = torch.ones(64, 64)
    save_file(stored, model / "model.safetensors", {"format": "pt"})
    assert_matches_transformers(make_engine(model, **SMALL), model)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_heads_of_256_and_512_in_bfloat16(tmp_path, device):
    model = save_random(
        tmp_path, config_of(EXPERTS, head_dim=256, global_head_dim=512, top_k_experts=5)
    )
    stored = load_file(model / "model.safetensors")
    for name in filter(lambda name: "q_norm" in name, stored):
        stored[name] /= 16  # scores have no scale, and would be too sharp for 16 bits
    save_file(stored, model / "model.safetensors", {"format": "pt"})
    rounded = prompt_logprobs(model, dtype="bfloat16", device=device, ahead=False)
    assert 0 < (rounded - prompt_logprobs(model)).abs().mean() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("case", [SHARED, "gemma4_unified_text"])
def test_fp8_at_load_leaves_the_per_layer_modules_as_they_are(saved, tmp_path, case):
    plain = write(saved(case), tmp_path, {}, eight_bits)[1]
    assert_matches_transformers(make_engine(saved(case), quantization="fp8", **SMALL), plain)


@pytest.mark.slow
def test_a_layer_that_reads_fp8_kv_undoes_the_scales_of_its_source(saved, tmp_path):
    """Float8 rounds alike at every power of two, so such scales must change next to nothing."""
    file = shutil.copytree(saved(SHARED), tmp_path / "copy") / "model.safetensors"
    names = [f"model.layers.{i}.self_attn.{plane}_scale" for i in range(4) for plane in "kv"]
    save_file(load_file(file) | {name: torch.tensor(0.25) for name in names}, file)
    scaled, plain = (prompt_logprobs(m, kv_cache_dtype="fp8") for m in (file.parent, saved(SHARED)))
    assert 0 < (scaled - plain).abs().mean() < 0.05


@pytest.mark.slow
def test_drafting_for_itself_changes_no_token(saved):
    asked, model = request(random_prompt(50, 3), 20, temperature=1, seed=1), saved(SHARED)
    engine = make_engine(model, speculate="draft", draft_model=str(model), draft_tokens=3, **SMALL)
    assert generate(engine, asked)[0].tokens == generate(make_engine(model), asked)[0].tokens
    assert engine.load().accepted_tokens > 10


@pytest.mark.slow
@pytest.mark.parametrize("case", [SHARED, EXPERTS])
def test_through_two_stages_on_both_sides(saved, case):
    model, prompt = saved(case), random_prompt(35, 0) * 2
    flags = ("--dtype", "float32", "--speculate", "ngram", "--max-num-batched-tokens", 32)
    flags += ("--pipeline-parallel-size", 2)
    ranks = ("--tensor-parallel-size", 2)
    with pair(model, (), ranks, flags) as cluster, growth(cluster, cluster.decode) as grown:
        (choice,) = complete(cluster, prompt, 12, logprobs=0)["choices"]
    assert grown["prefill_tokens"] == 0
    assert_logprobs_match(model, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])


def test_a_pipeline_is_cut_only_before_the_layers_whose_kv_is_shared(saved):
    spec = load_spec(saved(SHARED))
    halves = [_stage_layers(spec, Shard(stage=stage, stages=2)) for stage in range(2)]
    assert halves == [range(2), range(2, 6)]
    with pytest.raises(SetupError, match="--pipeline-parallel-size can be at most 2"):
        _stage_layers(spec, Shard(stage=0, stages=3))


ROPES = CONFIGS[SHARED]["rope_parameters"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 5}, "num_kv_shared_layers 5"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input 100"),
        (
            {"rope_parameters": ROPES | {"full_attention": {"rope_type": "linear", "factor": 2.0}}},
            "RoPE scaling 'linear'",
        ),
    ],
)
def test_what_cannot_run_is_refused_by_name(saved, tmp_path, change, named):
    edit_json(shutil.copy(saved(SHARED) / "config.json", tmp_path / "config.json"), **change)
    with pytest.raises(SetupError, match=named):
        load_spec(tmp_path)
