"""Tokens to text, with no server."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, normalizers
from transformers import PreTrainedTokenizerFast

from baton.proto.errors import SetupError
from baton.services.gateway.prompt.tokenizer import Tokenizer
from baton.services.gateway.reply.detokenizer import Detokenizer
from baton.services.gateway.reply.stops import StopMatcher

REPEATABLE = settings(derandomize=True, deadline=None, max_examples=200)


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    """Built like Llama 2's: it drops a text's first space, and spells rare characters in bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    )
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    folder = tmp_path_factory.mktemp("byte-fallback")
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def byte_level(tiny_model):
    return Tokenizer(tiny_model)


@pytest.fixture(scope="module", params=["byte_level", "byte_fallback"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


@REPEATABLE
@given(prompt=st.sampled_from(["b", "b a", "b😀"]), text=st.text("ab 😀漢é\n", max_size=12))
def test_text_follows_the_prompt_with_no_character_broken(tokenizer, prompt, text):
    detokenizer = Detokenizer(tokenizer.backend, tokenizer.encode(prompt, add_special_tokens=True))
    pieces = map(detokenizer.push, tokenizer.encode(text, add_special_tokens=False))
    assert "".join(pieces) == text
    assert detokenizer.flush() == ""


@REPEATABLE
@given(noise=st.lists(st.integers(0, 255), max_size=80))
def test_text_recovers_after_any_bytes(tokenizer, noise):
    detokenizer = Detokenizer(tokenizer.backend)
    tokens = noise + tokenizer.encode("bb ab", add_special_tokens=False)
    assert "".join(map(detokenizer.push, tokens)).endswith("bb ab")


@REPEATABLE
@given(
    pieces=st.lists(st.text("abc", max_size=3), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    include=st.booleans(),
)
def test_stops_equal_a_search_of_the_whole_text(pieces, stops, include):
    matcher, sent, seen = StopMatcher(stops, include=include), "", ""
    for piece in pieces:
        sent += matcher.push(piece, may_stop=True)
        seen += piece
        starts = [seen.find(stop) for stop in stops if stop in seen]
        assert bool(matcher.matched) == bool(starts)
        if starts:
            assert sent == seen[: min(starts)] + matcher.matched * include
            return
    assert sent + matcher.held == seen


def test_a_folder_with_no_tokenizer_names_the_flag(tiny_model, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny_model / "config.json").read_bytes())
    with pytest.raises(SetupError, match="--tokenizer"):
        Tokenizer(tmp_path)
