"""Latent attention in other forms than those that every family is tested in."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.engine.execution import batch
from baton.engine.execution.graphs import Graphs
from baton.kernels.latent import plan
from baton.models.decoder import _check_stages
from baton.models.loading.config_files import read_config
from baton.models.parallel import Shard
from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from baton.proto.steps import Span
from tests.engine.support import DEVICES, generate, make_engine, random_prompt, request
from tests.models.cases.latent import YARN
from tests.models.families.test_families import SMALL, logprobs
from tests.models.lora.adapters import save_adapter
from tests.models.quantization.formats import FORMATS, eight_bits, fp8_blocks, write
from tests.models.support import assert_logprobs_match, assert_matches_transformers, edit_json
from tests.services.worker.support import complete, growth, pair

slow = pytest.mark.slow
TP, PP = "--tensor-parallel-size", "--pipeline-parallel-size"
QUANTIZED = r".*\.(\w+_proj(_with_mqa)?|wq_b|wk)"


@pytest.fixture
def edited(saved, tmp_path):
    def edit(case, without=(), **changes):
        model = shutil.copytree(saved(case), tmp_path / "copy")
        edit_json(model / "config.json", without, **changes)
        return model

    return edit


@pytest.mark.parametrize(
    ("case", "model_type", "version"),
    [
        ("deepseek_v2 lite", "deepseek_v2", "V2"),
        ("deepseek_v3", "deepseek_v3", "V3"),
        ("deepseek_v3", "kimi_k2", "V3"),
    ],
)
def test_a_config_as_published_needs_none_of_the_code_that_it_names(
    saved, edited, case, model_type, version
):
    scaling = {key: value for key, value in YARN.items() if not key.startswith("rope_")}
    model = edited(
        case,
        ["rope_parameters", "head_dim", "qk_head_dim", "rope_interleave"],
        model_type=model_type,
        auto_map={"AutoModelForCausalLM": f"modeling_deepseek.Deepseek{version}ForCausalLM"},
        rope_theta=300,
        rope_scaling=scaling | {"type": "yarn", "factor": 8},
        moe_layer_freq=1,
        scoring_func="softmax" if version == "V2" else "sigmoid",
        topk_method="greedy" if version == "V2" else "noaux_tc",
    )
    assert torch.equal(logprobs(model), logprobs(saved(case)))


def test_kimi_k2_5_as_published_runs_as_text(saved, tmp_path):
    """Only its experts are quantised, and only its text model's config says so."""
    model, plain = write(saved("deepseek_v3"), tmp_path, *FORMATS["w4a16"], r".*\.experts\..*")
    tensors = load_file(file := model / "model.safetensors")
    save_file({f"language_model.{name}": each for name, each in tensors.items()}, file)
    code = {"AutoModelForCausalLM": "modeling_kimi_k25.KimiK25ForConditionalGeneration"}
    text = read_config(model) | {"model_type": "kimi_k2"}
    config = {"model_type": "kimi_k25", "auto_map": code, "text_config": text, "vision_config": {}}
    (model / "config.json").write_text(json.dumps(config))
    assert_matches_transformers(make_engine(model, **SMALL), plain)


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("deepseek_v2", {"norm_topk_prob": True}),
        ("deepseek_v2", {"topk_method": "noaux_tc"}),
        ("deepseek_v2", {"scoring_func": "sigmoid"}),
        ("deepseek_v2", {"mlp_bias": True}),
        ("deepseek_v3", {"attention_bias": True}),
        ("deepseek_v3", {"moe_layer_freq": 2}),
        ("deepseek_v3", {"num_key_value_heads": 2}),
        ("deepseek_v32", {"rope_interleave": False}),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full"]}),
    ],
    ids=str,
)
def test_what_cannot_run_is_refused_by_name(edited, case, change):
    with pytest.raises(SetupError, match=f"^{next(iter(change))} .* not supported"):
        load_spec(edited(case, **change))


def test_a_stage_cannot_begin_with_a_layer_that_has_no_indexer(saved):
    spec = load_spec(saved("glm_moe_dsa"))
    _check_stages(spec, Shard(stages=2))
    with pytest.raises(SetupError, match="parts layer 1 from layer 0"):
        _check_stages(spec, Shard(stages=3))


@slow
def test_an_adapter_of_kv_b_proj_is_refused_by_name(saved, tmp_path):
    model = saved("deepseek_v3")
    adapter = save_adapter(model, tmp_path, target_modules=["o_proj", "kv_b_proj"])
    with pytest.raises(SetupError, match="kv_b_proj"):
        make_engine(model, enable_lora=True, **SMALL).model.runner.rank.adapters.read(adapter)


@pytest.mark.parametrize("case", [pytest.param("deepseek_v3", marks=slow), "deepseek_v32"])
def test_a_checkpoint_in_block_scaled_fp8(saved, tmp_path, case):
    """Its blocks divide neither the latent's 80 outputs nor a head's."""
    quantized, plain = write(saved(case), tmp_path, *fp8_blocks(32, 32), QUANTIZED)
    assert_matches_transformers(make_engine(quantized, **SMALL), plain)


@slow
def test_fp8_at_load_leaves_kv_b_proj_and_the_indexers_weights_as_they_are(saved, tmp_path):
    model = saved("deepseek_v32")
    plain = write(model, tmp_path, {}, eight_bits, rf"(?!.*(kv_b|weights)_proj){QUANTIZED}")[1]
    assert_matches_transformers(make_engine(model, quantization="fp8", **SMALL), plain)


@slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("settings", "bound"),
    [({"kv_cache_dtype": "fp8"}, 0.15), ({"dtype": "bfloat16"}, 0.05)],
    ids=["fp8 KV", "bfloat16"],
)
def test_fewer_bits_stay_near_float32(saved, settings, bound, device):
    model = saved("deepseek_v3")
    rounded = logprobs(model, device=device, ahead=False, **settings)
    assert 0 < (rounded - logprobs(model)).abs().mean() < bound


@slow
@pytest.mark.parametrize("case", ["deepseek_v2 lite", "deepseek_v3"])
def test_eight_bit_activations_stay_near_those_of_the_same_weights(saved, case):
    exact, rounded = (
        logprobs(saved(case), quantization="fp8", activation_quantization=choice)
        for choice in ("off", "on")
    )
    assert 0 < (rounded - exact).abs().mean() < 0.2


def test_the_cache_holds_the_latent_alone(saved):
    engine = make_engine(saved("glm_moe_dsa"), kv_cache_dtype="fp8", **SMALL)
    shards = engine.model.runner.rank.cache.shards
    assert [shard.slot_bytes for shard in shards] == [2 * (64 + 16 + 48), 64 + 16]


@slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["deepseek_v3", "glm_moe_dsa"])
def test_drafting_for_itself_changes_no_token(saved, case, device):
    asked, model = request(random_prompt(30, 3), 20), saved(case)
    drafting = {"speculate": "draft", "draft_model": str(model), "draft_tokens": 3}
    engine = make_engine(model, device=device, ahead=device == "cpu", **drafting, **SMALL)
    assert generate(engine, asked)[0].tokens == generate(make_engine(model), asked)[0].tokens
    assert engine.load().accepted_tokens > 10


@slow
def test_latents_come_back_from_the_host_tier(saved):
    model, prompt = saved("deepseek_v32"), random_prompt(70, 0)
    engine = make_engine(model, **SMALL | {"num_blocks": 12, "host_cache_gb": 0.01})
    for seed in range(4):
        generate(engine, request(random_prompt(70, seed), 1))
    (answer,) = generate(engine, request(prompt, 8, logprobs=0))
    assert answer.outputs[0].cached_tokens == 64
    assert_logprobs_match(model, prompt, answer.tokens, [s.value for s in answer.logprobs])


@slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_prompt_leaves_the_graphs_when_it_outgrows_their_workspace(saved, monkeypatch, device):
    monkeypatch.setattr(plan, "_CAPACITY", 4 * 128)
    model, prompt, buckets, load = (
        saved("deepseek_v3"),
        random_prompt(200, 0),
        [],
        batch.Batcher.load,
    )
    if device == "cpu":  # padded as for graphs
        monkeypatch.setattr(Graphs, "stage", lambda self, function: function)
    engine = make_engine(model, device=device, ahead=False, **SMALL)
    if device == "cpu":
        graphs = engine.model.runner.rank.graphs
        graphs.buckets, graphs.prompt_buckets = [4], [64]

    def recording(self, spans, graphs):
        buckets.append((loaded := load(self, spans, graphs)).bucket)
        return loaded

    monkeypatch.setattr(batch.Batcher, "load", recording)
    (answer,) = generate(engine, request(prompt, 4, logprobs=0))
    assert [bool(bucket) for bucket in buckets[:6]] == [True] * 3 + [False] * 2 + [True]
    assert_logprobs_match(model, prompt, answer.tokens, [s.value for s in answer.logprobs])


def test_ranks_with_unequal_shares_of_the_heads_choose_the_same_graphs(saved, monkeypatch):
    monkeypatch.setattr(plan, "_CAPACITY", 512)
    runner = make_engine(saved("deepseek_v3"), **SMALL).model.runner
    runner.rank.graphs.prompt_buckets = [64]
    for number in range(3):  # with one, one and two heads
        rank = copy.copy(runner.rank)
        rank.shard = Shard(number, 3)
        batcher = batch.Batcher(rank, runner.state_specs, pads_prompts=True)
        chunks = (Span(0, 0, 64, context, is_prompt=True) for context in (256, 320))
        assert [bool(batcher.load([chunk]).bucket) for chunk in chunks] == [True, False]


@slow
@pytest.mark.parametrize(
    ("case", "prefill", "decode", "copies", "width"),
    [
        ("deepseek_v3", (TP, 3), (TP, 2), 2, 2 * 80),
        ("glm_moe_dsa", (TP, 2), (PP, 2), 1, 3 * 80 + 2 * 48),
    ],
)
def test_a_hand_over_sends_a_latent_once_to_each_rank_that_holds_its_layer(
    saved, case, prefill, decode, copies, width
):
    model, prompt = saved(case), random_prompt(70, 0)
    with pair(model, prefill, decode, ("--dtype", "float32", "--speculate", "off")) as cluster:
        with growth(cluster, cluster.decode) as grown:
            (choice,) = complete(cluster, prompt, 8, logprobs=0)["choices"]
        assert grown["kv_bytes_received"] == copies * len(prompt) * width * 4
    assert_logprobs_match(model, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
