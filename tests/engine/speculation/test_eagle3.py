"""EAGLE-3 heads with the switches and layouts that trainers publish, and over other families."""

import json

import pytest

from baton.models.heads.eagle_config import read_eagle3
from baton.proto.errors import SetupError
from tests.engine.heads import HIDDEN, LLAMA, Eagle3
from tests.engine.support import (
    DEVICES,
    generate,
    make_engine,
    random_prompt,
    record_drafts,
    request,
)
from tests.models.support import assert_logprobs_match, config_of, save_random

IDS = "eagle_aux_hidden_state_layer_ids"
NARROWER = {"hidden_size": 32, "head_dim": 16, "target_hidden_size": HIDDEN}
VARIANTS = {
    "another hidden size": {"config": NARROWER | {"fc_norm": True}},
    "EAGLE 3.1": {"config": {"fc_norm": True, "norm_output": True}, "layer": "layers.0"},
    "the target's type": {
        "config": {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "qwen2"}
    },
    "ModelOpt": {
        "config": {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {IDS: [1, 2, 5]}},
        "known": None,
        "taps": (2, 3, 6),
    },
    "speculators": {
        "config": {"norm_before_fc": True, "norm_before_residual": True, IDS: [1, 4]},
        "taps": (1, 4),
        "layer": "layers.0",
    },
}


def assert_drafts_as_its_reference(model, head, device="cpu"):
    settings = {"speculate": "eagle", "draft_model": str(head.folder), "max_model_len": 64}
    engine, prompt = make_engine(model, device=device, **settings), random_prompt(21, 0)
    seen, (answer,) = record_drafts(engine), generate(engine, request(prompt, 12, logprobs=0))
    assert_logprobs_match(model, prompt, answer.tokens, [each.value for each in answer.logprobs])
    assert len(seen) > 4
    for tokens, drafted in seen:
        assert drafted == head.drafts(tokens, len(drafted))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_drafts_as_its_reference(deep_model, tmp_path, variant):
    head = Eagle3(tmp_path, deep_model, **VARIANTS[variant])
    if variant == "speculators":
        own = {key: value for key, value in head.config.items() if key not in LLAMA}
        nested = {"speculators_model_type": "eagle3", "transformer_layer_config": LLAMA}
        (tmp_path / "config.json").write_text(json.dumps(own | nested))
    assert_drafts_as_its_reference(deep_model, head)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["qwen3_5_text", "jamba", "deepseek_v3", "gpt_oss", "gemma4_text"])
def test_over_other_families(tmp_path, case, device):
    model = save_random(tmp_path / "model", config_of(case))
    head = Eagle3(tmp_path / "head", model, config=NARROWER | {IDS: [0, 1]}, taps=(0, 1))
    assert_drafts_as_its_reference(model, head, device)


@pytest.mark.parametrize(
    ("config", "taps"),
    [
        ({}, (2, 18, 33)),
        ({"eagle_config": {IDS: [1, 17, 32]}}, (2, 18, 33)),
        ({"eagle_config": {IDS: [2, 18, 33]}}, (2, 18, 33)),
        ({"eagle_config": {IDS: [24, 30, 36]}}, (24, 30, 36)),
        ({IDS: [1, 17, 33]}, (1, 17, 33)),
    ],
)
def test_the_layers_that_a_head_reads(config, taps):
    assert read_eagle3(LLAMA | config, 36).taps == taps


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({IDS: [1, 37]}, "the model has 36 layers"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state False"),
        ({"model_type": "deepseek_v3"}, "not 'deepseek_v3'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, cause):
    with pytest.raises(SetupError, match=cause):
        read_eagle3(LLAMA | config, 36)
