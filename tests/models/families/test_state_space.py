"""State-space families in other forms than those that every family is tested in."""

import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.engine.support import DEVICES, generate, make_engine, random_prompt, request
from tests.models.lora.adapters import generate_adapted, save_adapter
from tests.models.quantization.formats import eight_bits, write
from tests.models.support import assert_logprobs_match, edit_json
from tests.services.worker.support import complete, pair

PROMPT = random_prompt(60, 0)
SMALL = {"max_num_batched_tokens": 40, "num_blocks": 40, "max_num_seqs": 2}


def logprobs(model, **settings):
    engine = make_engine(model, **SMALL | settings)
    (answer,) = generate(engine, request(PROMPT, 1, prompt_logprobs=0))
    return torch.tensor([score.value for score in answer.outputs[0].prompt_logprobs])


def changed(model, folder, without=(), **changes):
    edit_json(shutil.copytree(model, folder / "copy") / "config.json", without, **changes)
    return folder / "copy"


def own_code(module, name):
    return {"auto_map": {"AutoModelForCausalLM": f"modeling_{module}.{name}ForCausalLM"}}


@pytest.mark.parametrize(
    ("case", "without", "keys"),
    [
        (
            "nemotron_h",
            ["layers_block_type"],
            {"hybrid_override_pattern": "M*-ME", "attention_head_dim": 16}
            | own_code("nemotron_h", "NemotronH"),
        ),
        ("nemotron_h", [], {"layers_block_type": ["mamba", "attention", "mlp", "mamba", "moe"]}),
        ("jamba", [], {"sliding_window": None} | own_code("jamba", "Jamba")),
        ("falcon_mamba", [], {"expand": 16, "intermediate_size": 128}),
        ("granitemoehybrid", [], {"layer_types": ["mamba", "attention", "mamba"]}),
    ],
)
def test_a_config_as_its_maker_spells_it(saved, tmp_path, case, without, keys):
    ours, theirs = (
        load_spec(saved(case)),
        load_spec(changed(saved(case), tmp_path, without, **keys)),
    )
    assert (theirs.mixers, theirs.mlps) == (ours.mixers, ours.mlps)


def test_a_limit_of_the_time_step_beyond_float32_is_none(saved, tmp_path):
    """As in the config of Nemotron 3 Ultra."""
    model = changed(saved("nemotron_h"), tmp_path, time_step_limit=[0.0, 1e308])
    assert torch.equal(logprobs(model), logprobs(saved("nemotron_h")))


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("mamba", "hidden_act", "gelu"),
        ("mamba2", "rms_norm", False),
        ("jamba", "sliding_window", 64),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("nemotron_h", "mamba_hidden_act", "relu"),
        ("nemotron_h", "attention_head_dim", 32),
        ("nemotron_h", "n_shared_experts", 2),
    ],
)
def test_what_cannot_run_is_refused_by_name(saved, tmp_path, case, key, value):
    with pytest.raises(SetupError, match=f"{key} {value} is not supported"):
        load_spec(changed(saved(case), tmp_path, **{key: value}))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["jamba", "nemotron_h"])
def test_fp8_at_load_leaves_the_small_projections_as_they_are(saved, tmp_path, case):
    plain = write(saved(case), tmp_path, {}, eight_bits, r".*\.(?!x_|dt_)\w+_proj")[1]
    rounded = logprobs(saved(case), quantization="fp8")
    torch.testing.assert_close(rounded, logprobs(plain), atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["falcon_mamba", "bamba"])
def test_bfloat16_stays_near_float32(saved, case, device):
    rounded = logprobs(saved(case), dtype="bfloat16", device=device, ahead=False)
    assert 0 < (rounded - logprobs(saved(case))).abs().mean() < 0.05


@pytest.mark.slow
def test_an_adapter_of_the_time_steps_acts_as_if_merged(saved, tmp_path):
    """Unmerged, transformers reads `dt_proj.weight` itself, and so passes the adapter by."""
    trained = {"target_modules": ["dt_proj"], "bias": "lora_only"}
    adapter = save_adapter(saved("mamba"), tmp_path / "adapter", **trained)
    base = AutoModelForCausalLM.from_pretrained(saved("mamba"))
    PeftModel.from_pretrained(base, adapter.source).merge_and_unload().save_pretrained(tmp_path)
    engine = make_engine(saved("mamba"), enable_lora=True, **SMALL)
    (answer,) = generate_adapted(engine, request(PROMPT, 8, adapter=adapter, logprobs=0))
    assert_logprobs_match(tmp_path, PROMPT, answer.tokens, [s.value for s in answer.logprobs])


@pytest.mark.slow
def test_a_pipeline_stage_that_has_no_state(saved):
    model, flags = saved("nemotron_h latent"), ("--dtype", "float32", "--max-model-len", 128)
    stages = ("--pipeline-parallel-size", 2)  # the first has only the MLP and the experts
    with pair(model, stages, stages, flags) as cluster:
        (choice,) = complete(cluster, PROMPT, 12, logprobs=0)["choices"]
    assert_logprobs_match(model, PROMPT, choice["token_ids"], choice["logprobs"]["token_logprobs"])
