"""gpt-oss in MXFP4, against transformers on the weights that its own reader expands."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from baton.kernels.backend import torch_kernels
from baton.kernels.linear import packed
from baton.kernels.linear.mxfp4 import Mxfp4
from baton.kernels.linear.quantized import dense
from baton.models.layers.loader import Loader
from baton.models.loading.sources import RandomWeights
from baton.models.mlp.experts import ExpertsMlp
from baton.models.parallel import Shard
from baton.models.quantization.formats import read_quantization
from baton.models.quantization.rounding import round_to
from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.engine.support import DEVICES, make_engine, random_prompt
from tests.models.families.test_families import SMALL, logprobs
from tests.models.support import (
    assert_logprobs_match,
    assert_matches_transformers,
    edit_json,
    handed_over,
)

CONFIG = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}
DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def models(saved, tmp_path_factory):
    """A checkpoint with random codes and scales, and the same one expanded."""
    root = tmp_path_factory.mktemp("mxfp4")
    folders = [shutil.copytree(saved("gpt_oss"), root / name) for name in ("mxfp4", "plain")]
    stored, plain = (load_file(folder / "model.safetensors") for folder in folders)
    torch.manual_seed(0)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales).float().cpu()
    for folder, tensors in zip(folders, (stored, plain), strict=True):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folders[0] / "config.json", **CONFIG)
    return folders


def test_logits_match_transformers(models):
    assert_matches_transformers(make_engine(models[0], **SMALL), models[1])


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_is_that_of_the_expanded_weights(models, device):
    stored, plain = (logprobs(m, dtype="bfloat16", device=device, ahead=False) for m in models)
    assert (stored - plain).abs().median() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--enable-expert-parallel",)], ids=["slices", "whole"])
def test_a_hand_over_to_two_ranks(models, flags):
    """Three groups of 32 are divided between them, or five experts."""
    prompt = random_prompt(70, 0)
    (choice,) = handed_over(models[0], [prompt], (1, 2), "ngram", *flags)
    values = choice["logprobs"]["token_logprobs"]
    assert_logprobs_match(models[1], prompt, choice["token_ids"], values)


def test_random_weights_are_packed_for_experts_alone(models):
    method = read_quantization(CONFIG, dummy=True)
    kernels = replace(torch_kernels(), pack_experts=packed.pack_experts)
    weights = RandomWeights(torch.device("cpu"), torch.bfloat16)
    load, spec = Loader(weights, kernels, Shard(), quantization=method), load_spec(models[0])
    assert isinstance(ExpertsMlp(load, spec.mlps[0], 64)._experts.down, Mxfp4)
    assert isinstance(load.matrix(64, 64, range(64)), torch.Tensor)
    weight = torch.randn(16, 64)
    assert (dense(round_to(method.experts_at_load, weight)) - weight).norm() < 0.15 * weight.norm()


def test_the_size_of_gpt_oss_20b(tmp_path):
    config = AutoConfig.for_model("gpt_oss", num_hidden_layers=24, num_local_experts=32, **CONFIG)
    config.save_pretrained(tmp_path)
    assert load_spec(tmp_path).weight_bytes() == pytest.approx(13.76e9, rel=0.01)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda scales: scales.fill_(255), "not a number"),
        (lambda scales: scales.float(), "not torch.uint8"),
        (lambda scales: scales[:4], r"down_proj_scales in .* is \[4, 64, 3\]"),
    ],
)
def test_wrong_scales_are_refused(models, tmp_path, change, named):
    file = shutil.copytree(models[0], tmp_path / "copy") / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {f"{DOWN}_scales": change(tensors[f"{DOWN}_scales"].clone())}, file)
    with pytest.raises(SetupError, match=named):
        make_engine(file.parent, **SMALL)
