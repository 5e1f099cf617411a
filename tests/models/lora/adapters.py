"""Random adapters, saved by peft, and what peft says that they do."""

import functools
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from baton.models.lora.files import resolve_adapter
from baton.proto.control import Generate
from tests.engine.support import Answer


def save_adapter(model, folder, seed=0, **config):
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    defaults = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    with warnings.catch_warnings(action="ignore"):  # that GPT-2's matrices are transposed
        adapted = get_peft_model(base, LoraConfig(**defaults | config))
        torch.manual_seed(seed)
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.data.normal_(std=0.1)
            elif parameter.requires_grad:  # a bias of the model's own
                parameter.data += 0.1 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return resolve_adapter(str(folder))


@functools.cache
def _reference(model, adapter):
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if not getattr(base.config, "alibi", False):  # transformers 5.17 would add Falcon's twice
        base.set_attn_implementation("eager")
    return (PeftModel.from_pretrained(base, adapter.source) if adapter else base).eval()


@torch.inference_mode()
def assert_matches_peft(model, adapter, prompt, tokens, values):
    """The tokens are peft's greedy ones, and the values are its last log-probabilities."""
    ids = prompt + tokens
    expected = _reference(model, adapter)(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    assert tokens == expected[-len(tokens) :].argmax(-1).tolist()
    own = expected[range(len(expected)), ids[1:]][-len(values) :]
    torch.testing.assert_close(torch.tensor(values), own, atol=3e-4, rtol=0)


def queue(engine, job, fields):
    seq = engine.sequence_for(Generate(job=job, **fields))
    seq.adapter = seq.params.adapter and engine.adapters.read(seq.params.adapter).result(30)
    engine.submit(seq)
    return seq


def generate_adapted(engine, *requests):
    answers = [Answer() for _ in requests]
    for job, fields in enumerate(requests):
        queue(engine, job, fields)
    while (outputs := engine.step()) is not None:
        for output in outputs:
            answers[output.job].add(output)
    assert not list(engine.queues)
    return answers
