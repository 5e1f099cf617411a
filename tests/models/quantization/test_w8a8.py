"""W8A8 checkpoints against transformers, with its activations rounded in the same places."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from baton.models.quantization.formats import read_quantization
from tests.engine.support import generate, make_engine, random_prompt, request
from tests.models.quantization.formats import FORMATS, fp8_blocks, write
from tests.support.checkpoints import save_tiny_llama

PROMPT = random_prompt(80, 0)  # too long for the kernels of a few rows
HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def asking(name, **activations):
    """A compressed-tensors format, with a scheme for its activations."""
    config, writer = FORMATS[name]
    group = config["config_groups"]["group_0"] | {"input_activations": activations}
    return config | {"config_groups": {"group_0": group}}, writer


def after_four_bits(config, writer):
    """That format, with a group of W4A16 before its own."""
    groups = {"first": FORMATS["w4a16"][0]["config_groups"]["group_0"], **config["config_groups"]}
    return config | {"config_groups": groups}, writer


def to_fp8(x):
    scale = (x.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def to_int8(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round() * scale


CASES = {
    "fp8": (FORMATS["fp8 by tensor"], to_fp8),
    "block": (fp8_blocks(128, 128), to_fp8),
    "int8": (asking("int8", type="int", num_bits=8, strategy="token"), to_int8),
}
CASES["mixed"] = after_four_bits(*CASES["int8"][0]), to_int8


@torch.no_grad()
def mean_error(plain, rounding, answer):
    model = AutoModelForCausalLM.from_pretrained(plain)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, inputs: rounding(*inputs))
    logprobs = model(torch.tensor([PROMPT + answer.tokens])).logits[0].log_softmax(-1)
    expected = logprobs[len(PROMPT) - 1 :][range(len(answer.tokens)), answer.tokens]
    return (torch.tensor([score.value for score in answer.logprobs]) - expected).abs().mean()


def run(tmp_path, name, **settings):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "initializer_range": 0.06}
    shape = sizes if name == "block" else {}
    llama = save_tiny_llama(tmp_path / "llama", attention_bias=True, **shape)
    model, plain = write(llama, tmp_path, *CASES[name][0])
    engine = make_engine(model, **settings)
    (answer,) = generate(engine, request(PROMPT, 12, logprobs=0))
    return model, plain, engine, answer


@pytest.mark.parametrize("name", CASES)
def test_activations_are_rounded_before_every_projection(tmp_path, name):
    model, plain, engine, answer = run(tmp_path, name, activation_quantization="on")
    # A value between two codes may go either way. Missing one rounding of four would give half.
    assert mean_error(plain, CASES[name][1], answer) < mean_error(plain, lambda x: x, answer) / 4
    assert engine.model.fingerprint != make_engine(model).model.fingerprint


@pytest.mark.skipif(not HOPPER, reason="needs Hopper")
@pytest.mark.parametrize("name", CASES)
def test_in_cuda_graphs(tmp_path, name):
    settings = {"device": "cuda", "dtype": "float16", "max_num_seqs": 4, "num_blocks": 64}
    model, plain, engine, answer = run(tmp_path, name, **settings)
    # 16-bit rounding sends some activations to the neighbouring code.
    assert mean_error(plain, CASES[name][1], answer) < 0.1
    weights_only = make_engine(model, activation_quantization="off", **settings)
    assert engine.model.fingerprint != weights_only.model.fingerprint


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (FORMATS["fp8 by block"], True),
        (FORMATS["fp8 by channel"], False),
        (asking("fp8 by channel", type="float", num_bits=8, strategy="group"), True),
        (asking("fp8 by channel", type="int", num_bits=8, strategy="token"), False),
        (asking("int8", type="int", num_bits=8, strategy="tensor"), True),
        (asking("int8", type="int", num_bits=8, strategy="group"), False),
        (asking("int8", type="int", num_bits=8, strategy="token", symmetric=False), False),
        (asking("w4a16", type="int", num_bits=4, strategy="token"), False),
    ],
)
def test_a_checkpoint_that_does_not_ask_for_8_bit_activations_keeps_16(config, expected):
    assert read_quantization({"quantization_config": config[0]}).has_w8a8 == expected
