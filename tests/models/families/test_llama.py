"""The decoder against transformers, on checkpoints that transformers saved."""

import json

import pytest
import torch

from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.engine.support import generate, make_engine, random_prompt, request
from tests.models.support import edit_json
from tests.support.checkpoints import EOS, save_tiny_llama
from tests.support.oracle import greedy_tokens, reference_logits

LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "sharded files": {"max_shard_size": "40KB"},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "wide heads, one KV head": {"head_dim": 32, "num_key_value_heads": 1},
    "llama3": {
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0} | LLAMA_3
    },
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    "yarn": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        }
    },
}


def assert_matches_transformers(model):
    prompt = random_prompt(90, 0)
    engine = make_engine(model, max_num_batched_tokens=40)
    (answer,) = generate(engine, request(prompt, 8, prompt_logprobs=3))
    assert answer.tokens == greedy_tokens(model, prompt, 8)
    expected = reference_logits(model, prompt).log_softmax(-1)[:-1]
    scores = answer.outputs[0].prompt_logprobs
    own = expected[range(len(expected)), prompt[1:]]
    torch.testing.assert_close(torch.tensor([s.value for s in scores]), own, atol=1e-4, rtol=0)
    assert [score.top_ids for score in scores] == expected.topk(3).indices.tolist()


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    assert_matches_transformers(save_tiny_llama(tmp_path, **VARIANTS[variant]))


def test_old_spelling_of_rope_scaling_with_a_byte_order_mark(tmp_path):
    save_tiny_llama(tmp_path, **VARIANTS["llama3"])
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    config["torch_dtype"] = config.pop("dtype")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches_transformers(tmp_path)
    plain = load_spec(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert load_spec(tmp_path) == plain


def test_every_eos_id_of_the_generation_config_stops(tmp_path):
    prompt = random_prompt(9, 1)
    expected = greedy_tokens(save_tiny_llama(tmp_path), prompt, 12)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[EOS, expected[5]])
    (answer,) = generate(make_engine(tmp_path), request(prompt, ignore_eos=False))
    assert answer.tokens == expected[: expected.index(expected[5]) + 1]
    assert answer.finish == {0: "stop"}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "nothing"}, "'nothing' is not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"hidden_act": "mish"}, "mish"),
        ({"intermediate_size": 96}, r"gate_proj.weight .* is \[128, 64\], not \[96, 64\]"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, change, named):
    edit_json(save_tiny_llama(tmp_path) / "config.json", **change)
    with pytest.raises(SetupError, match=named):
        make_engine(tmp_path)


def test_a_cut_off_file_is_named(tmp_path):
    weights = save_tiny_llama(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(SetupError, match="cannot read the weights"):
        make_engine(tmp_path)


def test_the_fingerprint_tells_weights_and_types_apart(tmp_path):
    def fingerprint(name, seed=0, **settings):
        return make_engine(
            save_tiny_llama(tmp_path / name, seed=seed), **settings
        ).model.fingerprint

    assert fingerprint("a") == fingerprint("copy", block_size=32)
    others = [fingerprint("b", seed=1), fingerprint("c", dtype="bfloat16")]
    assert len({fingerprint("a"), fingerprint("d", load_format="dummy"), *others}) == 4


def test_a_context_that_does_not_fit_the_pool(tiny_model, caplog):
    with pytest.raises(SetupError, match="--max-model-len 64 would fit"):
        make_engine(tiny_model, num_blocks=4, max_model_len=100)
    assert make_engine(tiny_model, num_blocks=4).model.context == 64
    assert "the context is 64" in caplog.text
