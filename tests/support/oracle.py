"""What transformers says a model does."""

import functools

import torch
from transformers import AutoModelForCausalLM


@functools.cache
def reference_model(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


@torch.inference_mode()
def reference_logits(model, tokens):
    return reference_model(str(model))(torch.tensor([tokens])).logits[0]


@torch.inference_mode()
def greedy_tokens(model, prompt, count):
    """The next `count` greedy tokens, going on past EOS."""
    tokens, cache, new = [], None, prompt
    for _ in range(count):
        result = reference_model(str(model))(torch.tensor([new]), past_key_values=cache)
        cache, new = result.past_key_values, [int(result.logits[0, -1].argmax())]
        tokens += new
    return tokens
