"""Adapters against peft in float32, on random weights."""

import codecs
import itertools
import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma3Config

from baton.engine.execution.graphs import Graphs
from baton.models.lora.files import read_adapter, resolve_adapter
from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from baton.proto.sampling import Adapter
from tests.engine.support import DEVICES, make_engine, random_prompt, request
from tests.models.lora.adapters import assert_matches_peft, generate_adapted, queue, save_adapter
from tests.models.quantization.formats import FORMATS, write
from tests.models.support import CONFIGS, config_of, edit_json, save_random

SMALL = {"enable_lora": True, "max_num_batched_tokens": 40, "num_blocks": 60, "max_num_seqs": 6}
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.fixture(scope="module")
def three(tiny_model, tmp_path_factory):
    configs = [
        {"r": 16, "lora_alpha": 8},
        {"r": 3, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "up_proj"]}
        | {"layers_to_transform": [1]},
        {"rank_pattern": {"k_proj": 7, r"^model\.layers\.1\.mlp\.gate_proj": 2}}
        | {"alpha_pattern": {"down_proj": 20, "0.self_attn.k_proj": 1}},
    ]
    return [
        save_adapter(tiny_model, tmp_path_factory.mktemp("adapter"), seed, **config)
        for seed, config in enumerate(configs)
    ]


@pytest.fixture(scope="module")
def engine(tiny_model):
    return make_engine(tiny_model, **SMALL)


@pytest.fixture
def folder(three, tmp_path):
    return shutil.copytree(three[0].source, tmp_path / "copy")


def check(engine, model, adapters, prompts=None, count=8, **params):
    prompts = prompts or [random_prompt(21 + 9 * seed, seed) for seed in range(len(adapters))]
    pairs = list(zip(adapters, prompts, strict=True))
    asked = (request(prompt, count, adapter=each, logprobs=0, **params) for each, prompt in pairs)
    answers = generate_adapted(engine, *asked)
    for (adapter, prompt), answer in zip(pairs, answers, strict=True):
        scores = (answer.outputs[0].prompt_logprobs or []) + answer.logprobs
        assert_matches_peft(model, adapter, prompt, answer.tokens, [each.value for each in scores])
    return answers


def record_plans(engine):
    runner, plans = engine.model.runner, []
    launch = runner.launch
    runner.launch = lambda plan: plans.append(plan) or launch(plan)
    return plans


@pytest.mark.parametrize("device", DEVICES)
def test_three_adapters_and_the_base_in_one_batch(tiny_model, three, device):
    engine = make_engine(tiny_model, device=device, ahead=device == "cpu", **SMALL)
    plans = record_plans(engine)
    check(engine, tiny_model, [*three, None, three[0]])
    assert {0, 1, 2, 3} in [{span.adapter for span in plan.spans} for plan in plans]
    check(engine, tiny_model, [None])
    check(engine, tiny_model, [three[2], None], prompt_logprobs=0)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_adapters_in_a_step_of_many_prompt_tokens(tiny_model, three, device):
    """Its tiles are tall, and on a GPU it is replayed from a graph."""
    roomy = SMALL | {"max_num_batched_tokens": 640, "num_blocks": 100}
    engine = make_engine(tiny_model, device=device, **roomy)
    prompts = [random_prompt(length, length) for length in (290, 170, 90)]
    check(engine, tiny_model, [three[0], None, three[1]], prompts, 4)


def test_padded_batches_follow_a_change_of_adapter(tiny_model, three, monkeypatch):
    """As for graphs, where the same rows at the same lengths reuse their upload."""
    monkeypatch.setattr(Graphs, "stage", lambda self, function: function)
    engine = make_engine(tiny_model, **SMALL)
    engine.model.runner.rank.graphs.buckets = [4]
    for adapter in (three[0], three[1], None):
        check(engine, tiny_model, [adapter], [[1, 2, 3]], 3)


QUICK = ("gpt2", "phi3")
BIASED = ("qwen2", "bloom", "falcon", "opt 350m")


def targets_of(case):
    """The modules to adapt. peft refuses `out_proj` in some families."""
    inputs = [
        "x_proj",
        *(f"in_proj{end}" for end in ("", "_qkv", "_z", "_b", "_a", "_qkvz", "_ba")),
    ]
    if "kv_lora_rank" in CONFIGS[case]:  # all but kv_b_proj
        return [*ATTENTION, "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"]
    if case.split()[0] in ("mamba", "mamba2", "falcon_mamba", "nemotron_h"):
        return ATTENTION + inputs
    return [*ATTENTION, *inputs, "out_proj"] if "experts" in str(CONFIGS[case]) else "all-linear"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c in QUICK else pytest.mark.slow) for c in CONFIGS]
)
def test_every_family(saved, tmp_path, case, device):
    model = saved(case)
    adapter = save_adapter(model, tmp_path, target_modules=targets_of(case))
    engine = make_engine(model, device=device, ahead=device == "cpu", **SMALL)
    check(engine, model, [adapter, None])


@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")  # for a layer with no bias
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "case",
    ["gpt2", *(pytest.param(c, marks=pytest.mark.slow) for c in BIASED)],
)
def test_trained_biases(saved, tmp_path, case, device):
    model, first = saved(case), next(iter(load_spec(saved(case)).projections(0))).split(".")[-1]
    configs = [
        {"bias": "all", "target_modules": [first]},
        {"bias": "lora_only", "lora_bias": True, "lora_alpha": 6},
        {},  # it takes over a slot that had biases
        {"lora_bias": True},
    ]
    adapters = [save_adapter(model, tmp_path / str(n), n, **c) for n, c in enumerate(configs)]
    engine = make_engine(model, device=device, ahead=device == "cpu", max_loras=2, **SMALL)
    check(engine, model, [*adapters[:2], None])
    check(engine, model, adapters[2:])


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "gptq" else pytest.mark.slow) for n in FORMATS]
)
def test_over_a_quantised_model(tiny_model, three, tmp_path, name):
    quantized, plain = write(tiny_model, tmp_path, *FORMATS[name])
    check(make_engine(quantized, **SMALL), plain, [three[0], None])


@pytest.mark.slow
def test_factors_for_a_vision_tower_are_left_out(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = config_of("gemma3_text").to_dict()
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = save_random(tmp_path / "model", config)
    adapter = save_adapter(model, tmp_path / "adapter", target_modules=ATTENTION)
    assert any("vision" in name for name in load_file(tmp_path / "adapter" / WEIGHTS))
    check(make_engine(model, **SMALL), model, [adapter])


def test_only_the_same_adapter_shares_cached_blocks(engine, tiny_model, three):
    prompt, order = random_prompt(40, 77), [None, three[0], three[1]]
    answers = [check(engine, tiny_model, [each], [prompt], 2)[0] for each in order * 2]
    assert [answer.outputs[0].cached_tokens for answer in answers] == [0, 0, 0, 32, 32, 32]


@pytest.mark.slow
def test_adapters_take_turns_in_too_few_slots_and_blocks(tiny_model, three):
    engine = make_engine(tiny_model, **SMALL | {"max_loras": 2, "num_blocks": 11})
    prompts = [random_prompt(10, seed) for seed in range(6)]
    answers = check(engine, tiny_model, [*three, *three[::-1]], prompts, 40, n=3)
    assert all(answer.choices[2] == answer.tokens for answer in answers)
    assert engine.load().preemptions


def test_a_busy_adapter_cannot_keep_its_slot_for_ever_and_the_base_never_waits(tiny_model, three):
    engine, first_step = make_engine(tiny_model, **SMALL | {"max_loras": 1}), {}
    for job, adapter in enumerate([three[0], three[1], None]):
        queue(engine, job, request([job], 10, adapter=adapter))
    for step in range(40):
        if step % 4 == 0:
            queue(engine, 3 + step, request([5], 10, adapter=three[0]))
        for output in engine.step() or ():
            first_step.setdefault(output.job, step)
    assert first_step[2] == first_step[0] < first_step[1] < first_step.get(3, 40)


def test_the_least_recently_used_adapter_gives_up_its_slot(tiny_model, three):
    engine = make_engine(tiny_model, **SMALL | {"max_loras": 2})
    plans = record_plans(engine)
    for index in (0, 1, 0, 2, 0, 1):
        generate_adapted(engine, request([1], 1, adapter=three[index]))
    assert [install.slot for plan in plans for install in plan.installs] == [1, 2, 2, 2]


@pytest.mark.parametrize("device", DEVICES)
def test_a_draft_runs_without_the_adapter(tiny_model, tmp_path, device):
    adapter = save_adapter(tiny_model, tmp_path, lora_alpha=1)
    drafting = {"speculate": "draft", "draft_model": str(tiny_model), "draft_tokens": 3}
    engine = make_engine(tiny_model, device=device, ahead=device == "cpu", **SMALL | drafting)
    check(engine, tiny_model, [adapter], count=40)
    assert 0 < engine.load().accepted_tokens < engine.load().draft_tokens - 5


def test_kv_scales_fold_into_an_adapter_as_into_the_weights(tiny_model, three, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    PeftModel.from_pretrained(base, three[0].source).merge_and_unload().save_pretrained(tmp_path)
    scaled, scores = shutil.copytree(tiny_model, tmp_path / "base"), []
    for model, adapter in (tmp_path, None), (scaled, three[0]):
        file, planes = model / "model.safetensors", itertools.product((0, 1), "kv")
        scales = {f"model.layers.{i}.self_attn.{p}_scale": torch.tensor(0.25) for i, p in planes}
        save_file(load_file(file) | scales, file)
        asked = request(random_prompt(30, 0), 1, adapter=adapter, prompt_logprobs=0)
        (answer,) = generate_adapted(make_engine(model, kv_cache_dtype="fp8", **SMALL), asked)
        scores.append(torch.tensor([score.value for score in answer.outputs[0].prompt_logprobs]))
    assert (scores[0] - scores[1]).abs().mean() < 0.005


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_files_as_people_leave_them(engine, tiny_model, folder):
    """Narrowed by hand, with weights in torch's format, and then saved with a byte-order mark."""
    edit_json(folder / CONFIG, target_modules=ATTENTION, layers_to_transform=0)
    edit_json(folder / CONFIG, exclude_modules=".*k_proj")
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    (answer,) = check(engine, tiny_model, [resolve_adapter(str(folder))], [[1, 2, 3]])
    (folder / CONFIG).write_bytes(codecs.BOM_UTF8 + (folder / CONFIG).read_bytes())
    asked = request([1, 2, 3], 8, adapter=resolve_adapter(str(folder)))
    assert generate_adapted(engine, asked)[0].tokens == answer.tokens


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_dora": True}, "use_dora true"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "some"}, 'bias "some"'),
        ({"target_parameters": "mlp.experts.down_proj"}, "target_parameters"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_laterlora": True}, "use_laterlora"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"r": 0}, "is not valid"),
        ({"rank_pattern": {"(": 2}}, "is not valid"),
        ({"r": 17}, "rank 17, above --max-lora-rank 16"),
        ({"r": 8}, r"is \[16, \d+\], not \[8, \d+\]"),
        ({"target_modules": ["other"]}, "none of its target_modules"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(engine, folder, change, named):
    edit_json(folder / CONFIG, **change)
    with pytest.raises(SetupError, match=named):
        engine.adapters.read(resolve_adapter(str(folder))).result(30)


def test_keys_that_do_not_change_the_result_are_ignored(engine, tiny_model, folder):
    plain = read_adapter(resolve_adapter(str(folder)))
    notes = {"unsloth_fixed": True, "trainer": {"steps": 9}, "loraplus_lr_ratio": 16}
    edit_json(folder / CONFIG, loftq_config={"loftq_bits": 4}, **notes)
    assert read_adapter(resolve_adapter(str(folder))) == plain


def pair(module, outputs=64):
    return {f"{module}.lora_A.weight": (16, 64), f"{module}.lora_B.weight": (outputs, 16)}


@pytest.mark.parametrize(
    ("shapes", "value", "named"),
    [
        (pair("base_model.model.lm_head"), 0, "lm_head is not a projection"),
        (pair("model.layers.0.mlp.experts.0.up_proj"), 0, "experts.0.up_proj is not a projection"),
        (pair("model.layers.2.self_attn.q_proj"), 0, "the model has 2 layers"),
        ({"model.embed_tokens.lora_embedding_A": (16, 258)}, 0, "lora_embedding_A is not supp"),
        ({f"{QUERY}.lora_A.weight": (16, 64)}, 0, "q_proj lacks lora_B"),
        (pair(QUERY, 65), 0, r"is \[65, 16\], not \[64, 16\]"),
        (pair(QUERY) | {f"{QUERY}.lora_B.bias": (65,)}, 0, r"lora_B.bias of .* is \[65\]"),
        (pair(QUERY) | {"lm_head.bias": (258,)}, 0, "lm_head.bias is not supported"),
        (pair(QUERY) | {"model.norm.bias": (64,)}, 0, "norm.bias is not supported"),
        ({f"{QUERY}.bias": (64,)}, 0, "none of its target_modules"),
        (pair(QUERY), torch.nan, "not finite"),
    ],
)
def test_weights_that_cannot_run_are_refused_by_name(engine, folder, shapes, value, named):
    edit_json(folder / CONFIG, target_modules=".*")
    tensors = {name: torch.full(shape, float(value)) for name, shape in shapes.items()}
    save_file(tensors, folder / WEIGHTS)
    with pytest.raises(SetupError, match=named):
        engine.adapters.read(resolve_adapter(str(folder))).result(30)


def test_changed_files_are_refused_until_they_are_back(engine, folder):
    edit_json(folder / CONFIG, lora_alpha=3)
    adapter, good = resolve_adapter(str(folder)), (folder / WEIGHTS).read_bytes()
    (folder / WEIGHTS).write_bytes(good[:-1])
    with pytest.raises(SetupError, match="has changed since it was loaded"):
        engine.adapters.read(adapter).result(30)
    with pytest.raises(SetupError, match="weights are not readable"):
        engine.adapters.read(resolve_adapter(str(folder))).result(30)
    assert adapter.digest not in engine.adapters.digests
    (folder / WEIGHTS).write_bytes(good)
    assert engine.adapters.read(adapter).result(30).digest in engine.adapters.digests


def test_the_host_keeps_four_adapters_a_slot_and_one_copy_of_each(tiny_model, folder):
    cache, adapters, held = make_engine(tiny_model, **SMALL | {"max_loras": 1}).adapters, [], []
    for alpha in range(1, 7):
        edit_json(folder / CONFIG, lora_alpha=alpha)
        adapters.append(resolve_adapter(str(folder)))
        held.append(cache.read(adapters[-1]).result(30))
    assert cache.digests == [adapter.digest for adapter in adapters[2:]]
    assert cache.read(adapters[0]).result(30) is held[0]


def test_without_the_flag_an_adapter_is_refused(tiny_model, three):
    with pytest.raises(ValueError, match="--enable-lora"):
        queue(make_engine(tiny_model), 0, request([1], adapter=three[0]))


def test_a_hub_id_is_pinned_to_the_commit_of_its_revision(three, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commits = tmp_path / "models--owner--name", ["a" * 40, "b" * 40]
    (repository / "refs").mkdir(parents=True)
    for adapter, commit, branch in zip(three, commits, ("main", "other"), strict=False):
        shutil.copytree(adapter.source, repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    pinned = resolve_adapter("owner/name", "other")
    assert pinned == Adapter("owner/name", commits[1], three[1].digest)
    (repository / "refs" / "other").write_text(commits[0])
    assert read_adapter(pinned) == read_adapter(three[1])
    with pytest.raises(SetupError, match="owner/name at revision none"):
        resolve_adapter("owner/name", "none")
