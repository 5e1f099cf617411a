"""A tiny random checkpoint of each family, saved by transformers."""

import importlib
import json
import pkgutil

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.engine.support import generate, make_engine, random_prompt, request
from tests.models import cases
from tests.services.worker.support import complete, growth, pair
from tests.support.checkpoints import save_byte_tokenizer
from tests.support.oracle import reference_logits, reference_model

CONFIGS = {
    case: fields
    for file in pkgutil.iter_modules(cases.__path__, f"{cases.__name__}.")
    for case, fields in importlib.import_module(file.name).CONFIGS.items()
}


def config_of(case, **overrides):
    fields = json.loads(json.dumps(cases.COMMON | CONFIGS[case] | overrides))  # a deep copy
    return AutoConfig.for_model(case.split()[0], **fields)


def save_random(folder, config, auto_class=AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    for name, parameter in model.named_parameters():
        # Vectors start as all ones or all zeros, and matrices so small that inputs hardly matter.
        noise = 0.15 * torch.randn_like(parameter)
        parameter.data = parameter.data + noise if parameter.ndim == 1 else noise
        if name.endswith("A_log"):  # a slow decay, or a wrong state would soon be forgotten
            parameter.data.uniform_(-5, -2)
    for name, buffer in model.named_buffers():
        if name.endswith(("bias", "scalar")) and buffer.ndim == 1:  # a router's; a layer's
            buffer += 0.15 * torch.randn_like(buffer)
    model.save_pretrained(folder, **options)
    save_byte_tokenizer(folder)
    return folder


def edit_json(path, without=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))


def assert_logprobs_match(model, prompt, tokens, values, tolerance=2e-4):
    """The tokens after the prompt are transformers' greedy ones, and the last values are its."""
    # Some releases of transformers default to an attention that leaves Gemma 2's scores uncapped.
    reference_model(str(model)).set_attn_implementation("eager")
    ids = prompt + tokens
    expected = reference_logits(model, ids).log_softmax(-1)[:-1]
    assert tokens == expected[-len(tokens) :].argmax(-1).tolist(), "other tokens"
    own = expected[range(len(expected)), ids[1:]][-len(values) :]
    torch.testing.assert_close(torch.tensor(values), own, atol=tolerance, rtol=0)


def assert_matches_transformers(engine, model, length=90):
    """A prompt in chunks, then one that has its prefix, beside a short one that grows."""
    first = random_prompt(length, 0)
    (answer,) = generate(engine, request(first, 6, logprobs=0, prompt_logprobs=0))
    scores = answer.outputs[0].prompt_logprobs + answer.logprobs
    assert_logprobs_match(model, first, answer.tokens, [score.value for score in scores])

    prompts = [first[:70] + random_prompt(length - 70, 1), random_prompt(length - 78, 2)]
    before = engine.load().prefill_tokens
    answers = generate(engine, *(request(prompt, 14, logprobs=0) for prompt in prompts))
    assert engine.load().prefill_tokens - before == sum(map(len, prompts)) - 64
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_logprobs_match(model, prompt, answer.tokens, [s.value for s in answer.logprobs])


def prompt_logprobs(model, **settings):
    """Those of one random prompt, which is computed in two chunks."""
    small = {"max_num_batched_tokens": 40, "num_blocks": 40, "max_num_seqs": 2}
    engine = make_engine(model, **small | settings)
    (answer,) = generate(engine, request(random_prompt(60, 0), 1, prompt_logprobs=0))
    return torch.tensor([score.value for score in answer.outputs[0].prompt_logprobs])


def handed_over(model, prompts, degrees, speculate, *flags):
    """Each prompt's first choice, with its `usage`. The decode worker computed none of its KV."""
    flags += ("--speculate", speculate, "--dtype", "float32")
    with pair(model, *(("--tensor-parallel-size", each) for each in degrees), flags) as cluster:
        with growth(cluster, cluster.decode) as grown:
            answers = [complete(cluster, prompt, 20, logprobs=0) for prompt in prompts]
        assert grown["prefill_tokens"] == 0 < grown["kv_bytes_received"]
    return [answer["choices"][0] | {"usage": answer["usage"]} for answer in answers]
