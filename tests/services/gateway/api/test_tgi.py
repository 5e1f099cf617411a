"""TGI's routes through huggingface_hub's client."""

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import OverloadedError, ValidationError

from tests.services.gateway.support import API_KEY, HELLO, events, post
from tests.support.checkpoints import BOS, CONTEXT
from tests.support.oracle import greedy_tokens, reference_logits


@pytest.fixture
def client(scripted):
    return InferenceClient(scripted.url, provider="hf-inference", token=API_KEY)


@pytest.mark.parametrize("burst", [1, 4])
@pytest.mark.parametrize(
    ("fields", "text", "reason", "count"),
    [
        ({}, "é, b. c", "eos_token", 9),
        ({"max_new_tokens": 3}, "é,", "length", 3),
        ({"stop": ["b."]}, "é, b.", "stop_sequence", 6),
    ],
)
def test_text_and_details(scripted, client, burst, fields, text, reason, count):
    scripted.say("é, b. c")
    scripted.worker.burst = burst
    fields = fields | {"details": True, "return_full_text": False}
    whole = client.text_generation("Hi", **fields)
    stream = list(client.text_generation("Hi", stream=True, **fields))
    for answer in (whole, stream[-1]):
        assert (answer.generated_text, answer.details.finish_reason) == (text, reason)
        assert answer.details.generated_tokens == count
    assert [event.index for event in stream] == list(range(1, count + 1))
    assert [event.token.text for event in stream] == [token.text for token in whole.details.tokens]
    assert "".join(event.token.text for event in stream if not event.token.special) == text


def test_each_routes_shape(scripted):
    scripted.say("!")
    assert post(scripted, "/generate", inputs="Hi") == {"generated_text": "!"}
    assert post(scripted, "/", inputs="Hi") == [{"generated_text": "Hi!"}]
    assert events(scripted, "/generate_stream", inputs="Hi")[-1]["generated_text"] == "!"


def test_it_is_greedy_unless_told_otherwise(scripted, client):
    for fields in ({"repetition_penalty": 1.2}, {"do_sample": True}, {"top_k": 5, "truncate": 1}):
        client.text_generation("Hi", **fields)
    assert [request.params.temperature for request in scripted.worker.requests] == [0, 1, 1]
    assert scripted.last_prompt == "i"
    assert client.text_generation("Hi", do_sample=True, seed=7, details=True).details.seed == 7


def test_errors(scripted, client):
    with pytest.raises(ValidationError, match=r"parameters\.grammar"):
        client.text_generation("Hi", grammar={"type": "regex", "value": "a("})
    with pytest.raises(ValidationError, match=r"parameters\.top_p"):
        client.text_generation("Hi", top_p=2)
    scripted.say("a", end=False)
    stream = client.text_generation("Hi", stream=True)
    scripted.worker.refusal = "busy"
    with pytest.raises(OverloadedError):
        list(stream)


def test_a_chat_and_the_endpoints_facts(scripted, client):
    scripted.say("Hi")
    assert client.chat_completion(HELLO).choices[0].message.content == "Hi"
    chunks = client.chat_completion(HELLO, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "Hi"
    assert client.get_endpoint_info()["max_total_tokens"] == CONTEXT


def test_scores_are_transformers(tiny):
    details = (
        InferenceClient(tiny.url, token="unused")
        .text_generation(
            "Scores", max_new_tokens=3, details=True, decoder_input_details=True, top_n_tokens=2
        )
        .details
    )
    prompt, output = ([token.id for token in part] for part in (details.prefill, details.tokens))
    assert (prompt[0], len(prompt)) == (BOS, 7)
    assert output == greedy_tokens(tiny.model, prompt, 3)
    rows = reference_logits(tiny.model, prompt + output).log_softmax(-1)[:-1]
    values = [token.logprob for token in details.prefill + details.tokens]
    expected = rows[range(len(rows)), prompt[1:] + output].tolist()
    assert values == pytest.approx([None, *expected], abs=1e-4)
    top = [[token["id"] for token in row] for row in details.top_tokens]
    assert top == rows[-3:].topk(2).indices.tolist()
