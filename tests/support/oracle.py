"""What transformers says a model does."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

_LOADED = {}


def reference_model(model):
    """For a family that transformers lacks, the checkpoint has the same model in a subfolder."""
    if model not in _LOADED:
        folder = equivalent if os.path.isdir(equivalent := f"{model}/equivalent") else model
        _LOADED[model] = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    return _LOADED[model]


def forget_reference(model):
    """Frees one model. The others stay, since tests may have changed them."""
    del _LOADED[str(model)]


@torch.inference_mode()
def reference_logits(model, tokens):
    return reference_model(str(model))(torch.tensor([tokens])).logits[0]


@torch.inference_mode()
def greedy_tokens(model, prompt, count):
    """The next `count` greedy tokens, going on past EOS."""
    config = GenerationConfig(
        max_new_tokens=count, do_sample=False, eos_token_id=2**30, pad_token_id=0
    )
    ids = torch.tensor([prompt])
    output = reference_model(str(model)).generate(ids, config, attention_mask=torch.ones_like(ids))
    return output[0, len(prompt) :].tolist()


def expected_embedding(model, ids):
    with torch.no_grad():
        state = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0, -1]
    return pytest.approx((state / state.norm()).tolist(), abs=1e-5)
