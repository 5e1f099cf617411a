"""The tokenizer's routes, against transformers."""

import pytest
from transformers import AutoTokenizer

from baton.services.gateway.pipeline import MAX_TOKENIZED_CHARACTERS
from tests.services.gateway.support import HELLO, post, refusal
from tests.support.checkpoints import BOS, CHAT_TEMPLATE, CONTEXT, VOCAB_SIZE


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.mark.parametrize("text", ["", "a 😀", "longer than the context " * 50], ids=len)
def test_there_and_back(scripted, tokenizer, text):
    ids = tokenizer.encode(text)
    assert post(scripted, "/tokenize", prompt=text, return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": CONTEXT,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    assert post(scripted, "/tokenize", prompt=text, add_special_tokens=False)["tokens"] == ids[1:]
    assert post(scripted, "/detokenize", tokens=ids) == {"prompt": "<s>" + text}


def test_a_chat(scripted, tokenizer):
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert post(scripted, "/tokenize", messages=HELLO)["tokens"] == ids
    answer = post(scripted, "/chat_tokenize", messages=HELLO)
    assert answer["templated_text"] == tokenizer.decode(ids)
    assert [token["id"] for token in answer["tokenize_response"]] == ids


def test_tgis_form(scripted):
    assert post(scripted, "/tokenize", inputs="a") == [
        {"id": BOS, "text": "", "start": 0, "stop": 0},
        {"id": scripted.encode("a")[0], "text": "a", "start": 0, "stop": 1},
    ]


def test_tokenizer_info(scripted):
    info = scripted.http.get("/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"]) == ("<s>", "</s>")
    assert info["chat_template"] == CHAT_TEMPLATE


def test_refusals(scripted):
    assert refusal(scripted, "/tokenize")["param"] == "prompt"
    assert refusal(scripted, "/chat_tokenize", prompt="a")["param"] == "messages"
    too_long = "a" * (MAX_TOKENIZED_CHARACTERS + 1)
    assert refusal(scripted, "/tokenize", prompt=too_long)["param"] == "prompt"
    for token in (-3, VOCAB_SIZE):
        assert refusal(scripted, "/detokenize", tokens=[token])["param"].startswith("tokens")
