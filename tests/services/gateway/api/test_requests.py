"""What is accepted, and what is refused before any worker hears of it."""

import codecs
import json
import socket

import openai
import pytest

from baton.services.gateway.http.bodies import MAX_BODY_BYTES
from tests.services.gateway.support import API_KEY, CHAT, COMPLETIONS, HELLO, post, refusal
from tests.support.checkpoints import BOS, CONTEXT, VOCAB_SIZE

BAD_FOR_BOTH = [
    ("temperature", -0.1),
    ("temperature", "hot"),
    ("top_k", -2),
    ("top_k", 1.5),
    ("top_p", 0),
    ("top_p", 1.1),
    ("min_p", 2),
    ("repetition_penalty", 0),
    ("presence_penalty", 2.1),
    ("frequency_penalty", -2.1),
    ("seed", 2**64),
    ("seed", -(2**63) - 1),
    ("n", 0),
    ("n", 129),
    ("max_tokens", 0),
    ("max_tokens", -1),
    ("min_tokens", CONTEXT),
    ("stop", ""),
    ("stop", ["a"] * 65),
    ("stop_token_ids", [-3]),
    ("stop_token_ids", [VOCAB_SIZE]),
    ("logit_bias", {"-3": 1}),
    ("logit_bias", {str(VOCAB_SIZE): 1}),
    ("logit_bias", {"a": 1}),
    ("logit_bias", {"1": 101}),
    ("prompt_logprobs", 21),
    ("stream_options", 1),
    ("truncate_prompt_tokens", 0),
    ("priority", 101),
    ("typical_p", 0),
    ("allowed_token_ids", []),
    ("allowed_token_ids", [VOCAB_SIZE]),
    ("bad_words", [" "]),
    ("bad_words", ["a" * 65]),
    ("banned_tokens", [{"token_ids": [VOCAB_SIZE]}]),
    ("banned_tokens", [{"token_ids": [1] * 1025}]),
    ("logits_processors", [{"qualname": "f", "args": [1]}]),
    ("length_penalty", 2),
    ("guided_regex", "a("),
    ("guided_choice", []),
    ("guided_json", "{"),
    ("guided_json", {"type": "array", "uniqueItems": "yes"}),
    ("guided_json", {"description": "a" * 2**18}),
    ("guided_grammar", "root ::= missing"),
    ("structured_outputs", {}),
    ("structured_outputs", {"regex": "a", "choice": ["a"]}),
    ("response_format", {"type": "json_schema"}),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": 7}}}),
    # These would change the output, and are not supported.
    ("best_of", 2),
    ("tools", [{"type": "function", "function": {"name": "the_template_has_none"}}]),
    ("structural_tag", "{}"),
]
BAD_PROMPTS = ["", [], [""], [[]], [-3], [VOCAB_SIZE], [[1], [1, 2**70]], ["a", 1], 7, None]
BAD_MESSAGES = [
    [],
    None,
    "Hello",
    [{"content": "Hello"}],
    [{"role": "narrator", "content": "Hello"}],
    [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}],
    [{"role": "user", "content": [{"type": "text"}]}],
]


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [(path, *bad) for path in (COMPLETIONS, CHAT) for bad in BAD_FOR_BOTH]
    + [(COMPLETIONS, "prompt", prompt) for prompt in BAD_PROMPTS]
    + [(CHAT, "messages", messages) for messages in BAD_MESSAGES]
    + [(COMPLETIONS, "logprobs", 21), (CHAT, "top_logprobs", 2), (COMPLETIONS, "suffix", "a")],
)
def test_a_bad_field_is_named(scripted, path, field, value):
    body = {"prompt": "Hi"} if path == COMPLETIONS else {"messages": HELLO}
    error = refusal(scripted, path, **body | {field: value, "stream": True})
    assert error["type"] == "invalid_request_error"
    assert error["param"].startswith(field)
    assert field in error["message"]
    assert not scripted.worker.requests


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"{",
        b"[]",
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        pytest.param(b"[" * 100_000, id="deep"),
    ],
)
def test_a_bad_body_gets_400(scripted, content):
    response = scripted.http.post(COMPLETIONS, content=content)
    assert response.status_code == 400
    assert "body" in response.json()["error"]["message"]


def test_a_body_as_windows_saves_it_is_accepted(scripted):
    text = json.dumps({"prompt": "Hi"}, indent=1).replace("\n", "\r\n\r\n")
    assert scripted.http.post(COMPLETIONS, content=codecs.BOM_UTF8 + text.encode()).is_success


def test_a_huge_body_is_refused_before_it_is_sent(scripted):
    with socket.create_connection(("127.0.0.1", scripted.http.base_url.port), 10) as connection:
        head = f"Authorization: Bearer {API_KEY}\r\nContent-Length: {MAX_BODY_BYTES + 1}"
        connection.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\n{head}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("prompt", [[1] * CONTEXT, [1] * (CONTEXT + 1), "a" * 1_000_000], ids=len)
def test_a_prompt_that_leaves_no_room(scripted, prompt):
    error = refusal(scripted, prompt=prompt, max_tokens=1)
    assert f"maximum context length is {CONTEXT} tokens" in error["message"]
    assert error["code"] == "context_length_exceeded"


def test_default_lengths(scripted):
    post(scripted, prompt=[1])
    post(scripted, prompt=[1] * (CONTEXT - 3))
    post(scripted, CHAT, messages=HELLO, max_tokens=9, max_completion_tokens=7)
    room = CONTEXT - post(scripted, CHAT, messages=HELLO)["usage"]["prompt_tokens"]
    assert [request.params.max_tokens for request in scripted.worker.requests] == [16, 3, 7, room]


@pytest.mark.parametrize(("kept", "length"), [(3, 3), (-1, CONTEXT - 16)])
def test_truncation_keeps_the_end(scripted, kept, length):
    text = "a" * 100_000 + "xyz"
    answer = post(scripted, prompt=text, truncate_prompt_tokens=kept, echo=True)
    assert scripted.last_prompt == answer["choices"][0]["text"] == text[-length:]
    assert answer["usage"]["prompt_tokens"] == length


def test_add_special_tokens(scripted):
    post(scripted, prompt="Hi", add_special_tokens=False)
    assert scripted.last_prompt == "Hi"
    post(scripted, CHAT, messages=HELLO, add_special_tokens=True)
    assert scripted.last_prompt.startswith("<s><s>[user]")


def test_seeds(scripted):
    for seed in (2**64 - 2, 0, None, None):
        post(scripted, prompt="Hi", seed=seed)
    wrapped, zero, drawn, again = (request.params.seed for request in scripted.worker.requests)
    assert (wrapped, zero) == (-2, 0)
    assert drawn != again


def test_the_messages_that_clients_send(scripted):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "content": parts, "name": "ann"},
        {"role": "assistant", "content": None, "tool_calls": None, "refusal": None},
    ]
    nulls = dict.fromkeys(["n", "stop", "stream", "stream_options", "tools", "logprobs", "seed"])
    harmless = {"user": "ann", "metadata": {"a": 1}, "response_format": {"type": "text"}}
    post(scripted, CHAT, messages=messages, model="dummy", **nulls, **harmless)
    expected = "<s>[system] Be brief\n[user] One\nTwo\n[assistant] \n[assistant] "
    assert scripted.last_prompt == expected
    assert scripted.worker.requests[0].prompt.count(BOS) == 1


def test_models(scripted):
    (model,) = scripted.openai.models.list()
    assert (model.id, model.max_model_len) == (scripted.model, CONTEXT)
    assert scripted.openai.models.retrieve(model.id) == model
    with pytest.raises(openai.NotFoundError, match="'another' does not exist"):
        scripted.openai.completions.create(model="another", prompt="Hi")


def test_a_wrong_path_or_method_gets_the_envelope(scripted):
    for path, status in (("/v1/nothing", 404), (COMPLETIONS, 405)):
        response = scripted.http.get(path)
        assert response.status_code == status
        assert response.json()["error"]["message"]
