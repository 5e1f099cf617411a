"""Every sampling field, through a prefill and a decode worker, against transformers."""

import json
import random
from collections import Counter

import pytest
import torch
import transformers

from tests.services.gateway.support import CHAT, COMPLETIONS, HELLO, both_ways, post
from tests.support.checkpoints import CONTEXT, EOS
from tests.support.oracle import greedy_tokens, reference_logits, reference_model

PROMPT = list(range(40, 77))  # two blocks and a part
GREEDY = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "max_tokens": 12}


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return transformers.AutoTokenizer.from_pretrained(tiny_model)


def tokens_of(cluster, **body):
    return [c["token_ids"] for c in post(cluster, **body, return_token_ids=True)["choices"]]


def logits_along(cluster, output, prompt=PROMPT):
    """transformers' logits at each position of `output`."""
    return reference_logits(cluster.model, prompt + output)[len(prompt) - 1 : -1].clone()


def unseen(seed):
    """40 tokens that no other test on the shared cluster has sent."""
    return random.Random(seed).choices(range(256), k=40)


def total(cluster, counter):
    return sum(row[counter] for row in cluster.wait_idle())


@pytest.mark.parametrize("prompt", ["Once upon", ["Once", "upon a"], [5, 6, 7], [[5, 6], [7]]])
def test_the_four_prompt_shapes(tiny, tokenizer, prompt):
    sources = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    choices = both_ways(tiny, **GREEDY | {"prompt": prompt})
    for source, choice in zip(sources, choices, strict=True):
        ids = tokenizer.encode(source) if isinstance(source, str) else source
        assert choice["prompt_token_ids"] == ids
        assert choice["token_ids"] == greedy_tokens(tiny.model, ids, 12)


def test_a_chat_has_transformers_prompt(tiny, tokenizer):
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    answer = post(tiny, CHAT, **GREEDY, messages=HELLO, return_token_ids=True)
    assert answer["usage"]["prompt_tokens"] == len(ids)
    assert answer["choices"][0]["token_ids"] == greedy_tokens(tiny.model, ids, 12)


@pytest.mark.parametrize("length", [20, CONTEXT - 1])
def test_one_token(tiny, length):
    prompt = [token % 251 for token in range(length)]
    (choice,) = both_ways(tiny, **GREEDY | {"prompt": prompt, "max_tokens": 1})
    assert choice["token_ids"] == greedy_tokens(tiny.model, prompt, 1)
    assert choice["finish_reason"] == "length"


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-30}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}], ids=str
)
def test_sampling_at_its_limit_is_greedy(tiny, fields):
    body = GREEDY | {"temperature": 1, "logprobs": 5} | fields
    assert tokens_of(tiny, **body) == [greedy_tokens(tiny.model, PROMPT, 12)]


@pytest.mark.parametrize(
    ("fields", "warper"),
    [
        ({"top_k": -1}, transformers.TopKLogitsWarper(1000)),
        ({"top_k": 4}, transformers.TopKLogitsWarper(4)),
        ({"top_p": 0.5}, transformers.TopPLogitsWarper(0.5)),
        ({"min_p": 0.2}, transformers.MinPLogitsWarper(0.2)),
    ],
    ids=["temperature", "top_k", "top_p", "min_p"],
)
def test_samples_follow_transformers_distribution(tiny, fields, warper):
    outputs = tokens_of(
        tiny, **GREEDY | fields | {"temperature": 0.5, "n": 128, "seed": 1, "max_tokens": 3}
    )
    with torch.inference_mode():
        rows = torch.tensor([PROMPT + output for output in outputs])
        logits = reference_model(tiny.model)(rows).logits[:, -4:-1].flatten(0, 1)
    chances = warper(None, logits / 0.5).softmax(-1)
    drawn = chances.gather(1, rows[:, -3:].reshape(-1, 1))
    assert drawn.min() > 0
    # The samples' total log-probability lies within four standard deviations of its mean.
    logs = chances.clamp(min=1e-30).log()
    means = (chances * logs).sum(-1)
    variance = ((chances * logs**2).sum(-1) - means**2).sum()
    assert abs(drawn.log().sum() - means.sum()) < 4 * variance**0.5


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1.8},
        {"presence_penalty": -1.5},
        {"frequency_penalty": -0.7},
        {"repetition_penalty": 0.7, "presence_penalty": 0.4, "frequency_penalty": 0.3},
        {"logit_bias": {7: 2.5, 9: 3}},
    ],
    ids=str,
)
def test_penalties_and_bias(tiny, fields):
    (output,) = tokens_of(tiny, **GREEDY | fields | {"max_tokens": 30})
    assert output != greedy_tokens(tiny.model, PROMPT, 30)
    repetition = transformers.RepetitionPenaltyLogitsProcessor(
        fields.get("repetition_penalty", 1.0)
    )
    for position, logits in enumerate(logits_along(tiny, output)):
        logits = repetition(torch.tensor([PROMPT + output[:position]]), logits[None])[0]
        for token, count in Counter(output[:position]).items():
            logits[token] -= fields.get("presence_penalty", 0)
            logits[token] -= fields.get("frequency_penalty", 0) * count
        for token, bias in fields.get("logit_bias", {}).items():
            logits[token] += bias
        assert output[position] == logits.argmax(), position


def test_choices_differ_repeat_and_share_one_prompt(tiny):
    body = GREEDY | {"prompt": unseen("choices"), "n": 4, "seed": 5, "temperature": 1}
    before = total(tiny, "prefill_tokens")
    outputs = tokens_of(tiny, **body)
    assert total(tiny, "prefill_tokens") - before == 40
    assert len(set(map(tuple, outputs))) == 4
    assert [choice["token_ids"] for choice in both_ways(tiny, **body)] == outputs
    assert tokens_of(tiny, **body | {"seed": 6}) != outputs


def test_eos_min_tokens_and_ignore_eos(tiny):
    eager = {"prompt": PROMPT, "temperature": 0, "max_tokens": 8, "logit_bias": {EOS: 100}}
    (choice,) = both_ways(tiny, **eager)
    assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == ([EOS], "", "stop")
    assert tokens_of(tiny, **eager, min_tokens=3) == [[*greedy_tokens(tiny.model, PROMPT, 3), EOS]]
    assert tokens_of(tiny, **eager, ignore_eos=True) == [[EOS] * 8]


def test_stop_token_ids(tiny):
    expected = greedy_tokens(tiny.model, PROMPT, 6)
    (choice,) = both_ways(tiny, **GREEDY, stop_token_ids=[expected[-1]])
    assert choice["token_ids"] == expected[: expected.index(expected[-1]) + 1]
    assert choice["finish_reason"] == "stop"


def test_chat_logprobs_are_the_models_own(tiny):
    fields = {"logprobs": True, "top_logprobs": 5, "temperature": 0.5, "top_k": 3, "seed": 1}
    answer = post(tiny, CHAT, **GREEDY | fields, messages=HELLO, return_token_ids=True)
    (choice,) = answer["choices"]
    rows = logits_along(tiny, choice["token_ids"], answer["prompt_token_ids"]).log_softmax(-1)
    entries = choice["logprobs"]["content"]
    for token, row, entry in zip(choice["token_ids"], rows, entries, strict=True):
        values = [each["logprob"] for each in (entry, *entry["top_logprobs"])]
        assert values == pytest.approx([row[token].item(), *row.topk(5).values.tolist()], abs=1e-4)


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_echo_scores_every_token_cached_or_not(tiny, tokenizer, max_tokens):
    text = f"{max_tokens} is how many tokens follow this long prompt"
    body = GREEDY | {"prompt": text, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    ids = tokenizer.encode(text)
    ids += greedy_tokens(tiny.model, ids, max_tokens) if max_tokens else []
    rows = reference_logits(tiny.model, ids).log_softmax(-1)
    expected = rows[range(len(ids) - 1), ids[1:]].tolist()
    for _ in range(2):
        (choice,) = both_ways(tiny, **body)
        scores = choice["logprobs"]
        assert choice["text"].startswith(text)
        assert scores["token_logprobs"] == pytest.approx([None, *expected], abs=1e-4)
        assert scores["text_offset"][: len(text) + 1] == [0, *range(len(text))]
        assert scores["top_logprobs"][0] is None
        # lm-eval finds greedy tokens by exact comparison.
        pairs = zip(scores["token_logprobs"][1:], scores["top_logprobs"][1:], strict=True)
        greedy = [value == max(top.values()) for value, top in pairs]
        assert greedy == (rows[:-1].argmax(-1) == torch.tensor(ids[1:])).tolist()


def test_prompt_logprobs(tiny):
    (choice,) = post(tiny, **GREEDY, prompt_logprobs=2)["choices"]
    first, *entries = choice["prompt_logprobs"]
    assert first is None
    rows = reference_logits(tiny.model, PROMPT).log_softmax(-1)[:-1]
    for token, row, entry in zip(PROMPT[1:], rows, entries, strict=True):
        best = row.topk(2).indices.tolist()
        expected = {str(each): row[each].item() for each in (token, *best)}
        assert {k: v["logprob"] for k, v in entry.items()} == pytest.approx(expected, abs=1e-4)
        assert [entry[str(each)]["rank"] for each in best] == [1, 2]


def test_cached_tokens(tiny):
    body = GREEDY | {"prompt": unseen("cached")}
    usages = [post(tiny, **body)["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32]


def test_hanging_up_frees_the_workers(tiny):
    before = total(tiny, "generated_tokens")
    body = GREEDY | {"max_tokens": 450, "n": 16, "temperature": 1, "stream": True}
    with tiny.http.stream("POST", COMPLETIONS, content=json.dumps(body)) as response:
        assert next(response.iter_lines()).startswith("data: ")
    assert total(tiny, "generated_tokens") - before < 450 * 16
