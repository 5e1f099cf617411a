"""Mistral's checkpoints as they are published: under a vision tower, and in its own layout."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from baton.models.registry import load_spec
from baton.proto.errors import SetupError
from tests.engine.support import make_engine, random_prompt
from tests.models.lora.adapters import save_adapter
from tests.models.lora.test_lora import SMALL, check
from tests.models.quantization.formats import copy_with, write
from tests.models.support import config_of, edit_json, prompt_logprobs, save_random
from tests.services.gateway.prompt.test_tokenizer_files import save_tekken
from tests.services.worker.support import complete, pair
from tests.support.checkpoints import CONTEXT, VOCAB_SIZE
from tests.support.oracle import greedy_tokens

VISION = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
VISION |= {"num_hidden_layers": 1, "num_attention_heads": 2}
SHAPE = {"dim": 64, "n_layers": 2, "hidden_dim": 96, "n_heads": 4, "n_kv_heads": 2, "head_dim": 32}
SHAPE |= {"vocab_size": VOCAB_SIZE, "norm_eps": 1e-6, "rope_theta": 10000.0, "max_seq_len": CONTEXT}
LENGTH = {"original_max_position_embeddings": 32}
PARAMS = {
    "mistral": SHAPE | {"sliding_window": 21},
    "ministral": SHAPE | {"_sliding_window": [None, 21]},
    "mixtral": SHAPE
    | {"head_dim": 16, "norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": 21}
    | {"moe": {"num_experts": 4, "num_experts_per_tok": 2}},
    "ministral3": SHAPE
    | {"norm_eps": 1e-5, "rope_theta": 500.0, "tied_embeddings": False, "q_lora_rank": None}
    | {"llama_4_scaling": LENGTH | {"beta": 0.4}, "vision_encoder": {"hidden_size": 16}}
    | {"yarn": LENGTH | {"factor": 16, "apply_scale": False, "beta": 4, "alpha": 1}},
}
OWN_NAMES = {"embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn": "attention"}
OWN_NAMES |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
OWN_NAMES |= {"mlp": "feed_forward", "block_sparse_moe": "feed_forward"}
OWN_NAMES |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
OWN_NAMES |= {f"{each}_proj": f"w{each}" for each in "qkvo"}
OWN_NAMES |= {"weight_scale_inv": "qscale_weight", "activation_scale": "qscale_act"}
FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
FP8 |= {"dequantize": False, "modules_to_not_convert": ["model.vision_tower", "lm_head"]}


def own_layout(source, folder, params):
    """A checkpoint with Mistral's names, whose RoPE turns neighbouring values together."""
    tensors, dim = {}, params["head_dim"]
    for name, tensor in load_file(source / "model.safetensors").items():
        name = ".".join(OWN_NAMES.get(part, part) for part in name.split(".") if part != "model")
        if re.search(r"\.w[qk]\.weight", name):
            rows = torch.arange(len(tensor))
            tensor = tensor[rows // dim * dim + rows % dim // 2 + rows % 2 * (dim // 2)]
        tensors[name] = tensor
    folder.mkdir()
    save_file(tensors, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(params))
    return folder


def per_tensor_fp8(module, weight):
    scale = (weight.abs().max() / 440).bfloat16()
    codes = (weight / scale).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, "weight_scale_inv": scale, "activation_scale": scale.clone()}
    return tensors, codes.float() * scale


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c == "ministral3" else pytest.mark.slow) for c in PARAMS]
)
def test_its_own_layout_is_the_same_model(saved, tmp_path, case):
    model = own_layout(saved(case), tmp_path / "own", PARAMS[case])
    assert torch.equal(prompt_logprobs(model), prompt_logprobs(saved(case)))


@pytest.mark.slow
def test_fp8_in_both_layouts(saved, tmp_path):
    quantized, plain = write(saved("ministral3"), tmp_path, FP8, per_tensor_fp8)
    quantization = {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}
    own = own_layout(quantized, tmp_path / "own", PARAMS["ministral3"] | quantization)
    stored = load_file(quantized / "model.safetensors")
    stored = {f"language_model.{name}": tensor for name, tensor in stored.items()}
    wrapped = copy_with(quantized, tmp_path / "wrapped", stored)
    config = {"model_type": "mistral3", "quantization_config": FP8, "vision_config": VISION}
    config["text_config"] = config_of("ministral3").to_dict()
    (wrapped / "config.json").write_text(json.dumps(config))
    for model in (own, wrapped):
        torch.testing.assert_close(prompt_logprobs(model), prompt_logprobs(plain))


@pytest.mark.slow
def test_scales_by_row_move_with_their_rows(saved, tmp_path):
    def by_row(module, weight):
        scales = weight.abs().amax(1, keepdim=True) / 448
        codes = (weight / scales).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scales}, codes.float() * scales

    quantized, plain = write(saved("mistral"), tmp_path, FP8, by_row)
    own = own_layout(quantized, tmp_path / "own", PARAMS["mistral"] | {"quantization_config": FP8})
    torch.testing.assert_close(prompt_logprobs(own), prompt_logprobs(plain))


@pytest.mark.slow
def test_an_adapter_for_the_other_layout_fits(saved, tmp_path):
    own = own_layout(model := saved("mistral"), tmp_path / "own", PARAMS["mistral"])
    check(make_engine(own, **SMALL), model, [save_adapter(model, tmp_path / "adapter")])


@pytest.mark.slow
def test_a_fleet_serves_its_own_layout(saved, tmp_path):
    own = own_layout(model := saved("ministral3"), tmp_path / "own", PARAMS["ministral3"])
    save_tekken(own)
    prompt, flags = random_prompt(70, 0), ("--dtype", "float32", "--speculate", "off")
    with pair(own, (), ("--tensor-parallel-size", 2), flags) as cluster:
        (choice,) = complete(cluster, prompt, 12)["choices"]
    assert choice["token_ids"] == greedy_tokens(model, prompt, 12)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["mistral", "ministral", "ministral3"])
def test_the_text_model_under_a_vision_tower(tmp_path, case):
    text, tied = config_of(case).to_dict(), case == "ministral3"
    config = AutoConfig.for_model(
        "mistral3", text_config=text, vision_config=VISION, tie_word_embeddings=tied
    )
    model = save_random(tmp_path, config, AutoModelForImageTextToText)
    reference = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    # The published configs leave it out, and transformers then assumes true.
    edit_json(model / "config.json", ["tie_word_embeddings"])
    ids = torch.tensor(random_prompt(60, 0))
    expected = reference(ids[None]).logits[0].log_softmax(-1)[range(59), ids[1:]]
    torch.testing.assert_close(prompt_logprobs(model), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"kv_lora_rank": 512}, "kv_lora_rank"),
        ({"ffn_dim_multiplier": 1.3}, "ffn_dim_multiplier"),
        ({"model_type": "mamba"}, "mamba"),
        ({"causal": False}, "is_causal"),
        ({"dim": "wide"}, "dim"),
        ({"moe": PARAMS["mixtral"]["moe"] | {"num_shared_experts": 1}}, "num_shared_experts"),
        ({"moe": PARAMS["mixtral"]["moe"]}, "llama_4_scaling"),
        ({"sliding_window": [8, 16]}, "sliding_window"),
        ({"quantization": {"qformat_weight": "fp4"}}, "qformat_weight"),
        ({"llama_4_scaling": {"beta": 1, "original_max_position_embeddings": 8}}, "same length"),
    ],
)
def test_what_params_json_asks_and_cannot_run_is_refused_by_name(tmp_path, change, named):
    (tmp_path / "params.json").write_text(json.dumps(PARAMS["ministral3"] | change))
    with pytest.raises(SetupError, match=named):
        load_spec(tmp_path)
