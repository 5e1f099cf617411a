"""Adapters on experts and routers, against peft in float32 on random weights."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.kernels.backend import torch_kernels
from baton.kernels.linear.lora import plan_tiles
from baton.models.layers.loader import Loader
from baton.models.loading.sources import CheckpointWeights
from baton.models.lora.files import resolve_adapter
from baton.models.lora.slots import AdapterSlots
from baton.models.mlp.experts import ExpertsMlp
from baton.models.parallel import Shard
from baton.models.registry import load_spec
from baton.proto.adapters import Install
from baton.proto.errors import SetupError
from tests.engine.support import DEVICES, make_engine, random_prompt, request
from tests.models.lora.adapters import assert_matches_peft, generate_adapted, save_adapter
from tests.models.lora.test_lora import CONFIG, SMALL, WEIGHTS, check
from tests.models.support import edit_json

EXPERTS = SMALL | {"enable_expert_lora": True}
STACKED = ["experts.gate_up_proj", "experts.down_proj"]
TARGETS = {
    # With all-linear, so also the shared expert and its gate. Older peft does not find the experts.
    "qwen2_moe": {"target_parameters": [*STACKED, "gate.weight"]},
    "mixtral": {},
    "minimax_m2": {},
    "glm4_moe": {"r": 16},  # the stacked gate and up projection get twice that
    "granitemoeshared": {"target_parameters": [*STACKED, "router.weight"]},
    "llama4_text": {"target_parameters": STACKED, "target_modules": ["up_proj"]},
    "gpt_oss": {"target_parameters": [*STACKED, "router.weight"], "rank_pattern": {"weight": 2}},
    "qwen3_moe": {"target_parameters": STACKED[1:], "target_modules": []},
}

pytestmark = pytest.mark.filterwarnings("ignore:Unsupported layer type")  # peft's, of the experts


@pytest.fixture(scope="module")
def engine(saved):
    return make_engine(saved("qwen2_moe"), **EXPERTS)


@pytest.fixture(scope="module")
def stacked(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacked")
    save_adapter(saved("qwen2_moe"), folder, target_modules=[], target_parameters=STACKED)
    return folder


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c == "qwen2_moe" else pytest.mark.slow) for c in TARGETS]
)
def test_stacked_experts(saved, tmp_path, case, device):
    model = saved(case)
    adapters = [save_adapter(model, tmp_path / str(n), n, **TARGETS[case]) for n in range(2)]
    assert any(".experts.lora_A" in name for name in load_file(tmp_path / "0" / WEIGHTS))
    engine = make_engine(model, device=device, ahead=device == "cpu", **EXPERTS)
    check(engine, model, [*adapters, None])


def test_experts_with_modules_of_their_own(saved, engine, tmp_path):
    """As transformers 4 had them. Only some are adapted, so the oracle is a merged checkpoint."""
    merged, folder = shutil.copytree(saved("qwen2_moe"), tmp_path / "merged"), tmp_path / "adapter"
    weights, factors = load_file(merged / "model.safetensors"), {}
    torch.manual_seed(0)
    for name, weight in weights.items():
        if ".experts." in name and ".3." not in name and "1.mlp.experts.0.gate" not in name:
            module, rank = f"base_model.model.{name[:-7]}", 2 if "2.up_proj" in name else 4
            a, b = torch.randn(rank, weight.shape[1]) / 10, torch.randn(len(weight), rank) / 10
            factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            weight += b @ a * 8 / rank
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    folder.mkdir()
    save_file(factors, folder / WEIGHTS)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "rank_pattern": {"2.up_proj": 2}}
    config["target_modules"] = ["gate_proj", "up_proj", "down_proj"]
    (folder / CONFIG).write_text(json.dumps(config))

    prompt = random_prompt(30, 0)
    asked = request(prompt, 8, adapter=resolve_adapter(str(folder)), logprobs=0)
    (answer,) = generate_adapted(engine, asked)
    assert_matches_peft(merged, None, prompt, answer.tokens, [s.value for s in answer.logprobs])


def test_factors_the_other_way_round_as_peft_0_18_saved_them(engine, stacked, tmp_path):
    folder, tensors = shutil.copytree(stacked, tmp_path / "copy"), load_file(stacked / WEIGHTS)
    for first in [name for name in tensors if "lora_A" in name]:
        a, b = tensors[first], tensors[second := first.replace("lora_A", "lora_B")]
        tensors[first] = b.view(-1, 4, 5).permute(2, 1, 0).reshape(20, -1).contiguous()
        tensors[second] = a.view(5, 4, -1).permute(2, 1, 0).reshape(-1, 20).contiguous()
    save_file(tensors, folder / WEIGHTS)
    asked = [
        request([1, 2, 3], 8, adapter=adapter)
        for adapter in (resolve_adapter(str(folder)), resolve_adapter(str(stacked)), None)
    ]
    old, new, base = (answer.tokens for answer in generate_adapted(engine, *asked))
    assert old == new != base


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"r": 17}, "down_proj has rank 17, above --max-lora-rank 16"),
        ({"rank_pattern": {"gate_up_proj": 33}}, "above twice --max-lora-rank"),
        ({"r": 3}, r"is \[20, 32\], not \[15, 32\]"),
        ({"target_parameters": STACKED[1:]}, "experts.base_layer is not a projection"),
        ({"target_parameters": STACKED[:1]}, "fit both ways"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(engine, stacked, tmp_path, change, named):
    edit_json(shutil.copytree(stacked, tmp_path / "copy") / CONFIG, **change)
    with pytest.raises(SetupError, match=named):
        engine.adapters.read(resolve_adapter(str(tmp_path / "copy"))).result(30)


def test_without_the_flag_it_is_named(saved, stacked):
    engine = make_engine(saved("qwen2_moe"), **SMALL)
    with pytest.raises(SetupError, match="needs --enable-expert-lora"):
        engine.adapters.read(resolve_adapter(str(stacked))).result(30)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_the_terms_of_two_ranks_add_up(saved, stacked, expert_parallel):
    spec, where = load_spec(saved("qwen2_moe")), (torch.device("cpu"), torch.float32)
    x, tiles = torch.randn(9, 64), torch.from_numpy(plan_tiles(np.arange(9) % 2))

    def term(shard, tiles):
        slots = AdapterSlots(spec, 1, 16, *where, with_experts=True)
        load = Loader(CheckpointWeights(saved("qwen2_moe"), *where), torch_kernels(), shard)
        load = replace(load, expert_parallel=expert_parallel, adapters=slots)
        mlp = ExpertsMlp(load / "model.layers.1.mlp", spec.mlps[1], 64)
        slots.install([Install(1, slots.read(resolve_adapter(str(stacked))))])
        return mlp.partial(x, x, tiles)

    whole = term(Shard(), tiles)
    torch.testing.assert_close(term(Shard(0, 2), tiles) + term(Shard(1, 2), tiles), whole)
    assert not torch.allclose(term(Shard(), None), whole, atol=1e-3)
