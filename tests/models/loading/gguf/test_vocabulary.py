"""Tokenizers that are built from a GGUF file's metadata."""

import io
import random

import pytest
import sentencepiece
from tokenizers import Tokenizer

from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.tokenizer import load_tokenizer
from baton.proto.errors import SetupError
from tests import ROOT
from tests.models.loading.gguf.support import varied_text, write_gguf
from tests.support.checkpoints import SMOL_135M


def tokenizer_with(llama, tmp_path, **keys):
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    file = write_gguf(llama, tmp_path / "m.gguf", metadata=keys)
    return load_tokenizer(fetch_checkpoint(str(file), weights=False).folder)


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_gives_that_librarys_ids(llama, tmp_path, adds_space):
    lines, saved = (ROOT / "models/decoder.py").read_text().splitlines(), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=saved,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=adds_space,
        minloglevel=2,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())
    ids = range(len(oracle))
    tokenizer = tokenizer_with(
        llama,
        tmp_path,
        model="llama",
        tokens=[oracle.id_to_piece(each) for each in ids],
        scores=[oracle.get_score(each) for each in ids],
        token_type=[2, 3, 3] + [6 if oracle.is_byte(each) else 1 for each in ids[3:]],
        add_space_prefix=adds_space,
        **dict.fromkeys(("merges", "bos_token_id", "eos_token_id", "add_bos_token")),
    )
    for text in [*random.Random(0).sample(lines, 50), varied_text(300)]:
        assert tokenizer.encode(text) == oracle.encode(text, add_bos=True)
        assert tokenizer.decode(oracle.encode(text)) == text


def test_byte_level_gives_the_ids_of_the_models_own_tokenizer(llama, tmp_path):
    source = fetch_checkpoint(SMOL_135M, weights=False).folder
    file = write_gguf(llama, tmp_path / "m.gguf", vocabulary=source)
    own, oracle = (
        load_tokenizer(fetch_checkpoint(str(file), weights=False).folder),
        Tokenizer.from_file(str(source / "tokenizer.json")),
    )
    text = varied_text(2000, "<|im_end|>", "<|im_start|>")
    assert own.encode(text) == oracle.encode(text).ids
    assert own.chat_template == load_tokenizer(source).chat_template


def test_added_tokens_keep_their_kind_and_padding_is_no_text(llama, tmp_path):
    tokens = ["a", "b", "ab", "<|end|>", "<think>", "<|return|>", "[PAD6]"]
    keys = {"tokens": tokens, "token_type": [1, 1, 1, 3, 4, 3, 5], "merges": ["a b"]}
    keys |= {"bos_token_id": None, "eos_token_id": 5, "add_eos_token": True}
    tokenizer = tokenizer_with(llama, tmp_path, **keys).backend_tokenizer
    assert tokenizer.encode("ab<think>a<|end|>").ids == [2, 4, 0, 3, 5]
    assert tokenizer.decode([2, 4, 3, 6], skip_special_tokens=True) == "ab<think>"


@pytest.mark.parametrize("role", ["padding", "unknown"])
def test_an_ordinary_token_that_is_named_for_a_role_stays_text(llama, tmp_path, role):
    keys = {"tokens": ["!", "a", "!!", "<|end|>"], "token_type": [1, 1, 1, 3], "merges": ["! !"]}
    keys |= {"bos_token_id": None, "eos_token_id": 3, f"{role}_token_id": 0}
    tokenizer = tokenizer_with(llama, tmp_path, **keys).backend_tokenizer
    assert tokenizer.decode([1, 0, 3], skip_special_tokens=True) == "a!"
    assert tokenizer.encode("a!!").ids == [1, 2]


def test_an_unknown_way_to_split_asks_for_another_tokenizer(llama, tmp_path):
    with pytest.raises(SetupError, match=r"--tokenizer .*tokenizer.ggml.pre 'novel'"):
        tokenizer_with(llama, tmp_path, pre="novel")
