"""Each form in which a checkpoint may bring its tokenizer."""

import base64
import dataclasses
import io
import json
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers

from baton.engine.guidance.factory import GuideFactory
from baton.models.loading.hub import fetch_checkpoint
from baton.models.registry import load_spec
from baton.proto.sampling import SamplingParams
from baton.services.gateway.prompt.tokenizer import Tokenizer
from tests.support.checkpoints import BOS, EOS, SMOL_135M

TEXTS = ["a    b", "a\n\n\n1", "x =  12345 +\t 6", "  1.\n\n  2.", "Köln 猫🦊"]


def test_ids_are_those_of_tokenizer_json():
    folder = fetch_checkpoint(SMOL_135M, weights=False).folder
    file, tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json"), Tokenizer(folder)
    ours = [tokenizer.encode(text, add_special_tokens=True) for text in TEXTS]
    assert ours == [file.encode(text).ids for text in TEXTS]


def test_special_tokens_that_only_config_json_names(tiny_model, tmp_path):
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(tiny_model / name, tmp_path)
    assert Tokenizer(tmp_path).pretrained.eos_token == "</s>"


def save_sentencepiece(folder):
    """Trained with Llama 2's settings. Returns the ids that its own library gives a text."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a relay team passes the baton", "yes or no", *TEXTS[:4]]),
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return lambda text: processor.encode(text, add_bos=True)


def save_tekken(folder, listed=True):
    """30 special tokens, then a token for each byte, and one for "1."."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"1."]
    content = {
        "config": {"pattern": r"\S+|\s", "default_num_special_tokens": 30, "version": "v3"},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode()}
            for rank, piece in enumerate(pieces)
        ],
    }
    if listed:
        names = enumerate(["<unk>", "<s>", "</s>", "[INST]"])
        content["special_tokens"] = [{"rank": rank, "token_str": name} for rank, name in names]
    (folder / "tekken.json").write_text(json.dumps(content))
    return lambda text: [1, *(286 if b == 0 else 30 + b for b in text.replace("1.", "\0").encode())]


@pytest.mark.parametrize(
    "save",
    [save_sentencepiece, save_tekken, lambda folder: save_tekken(folder, listed=False)],
    ids=["tokenizer.model", "tekken.json", "the first tekken.json"],
)
def test_a_checkpoint_without_tokenizer_json(tiny_model, tmp_path, save):
    config = json.loads((tiny_model / "config.json").read_text())
    config |= {"model_type": "mistral", "vocab_size": 320, "bos_token_id": 1, "eos_token_id": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected, tokenizer = save(tmp_path), Tokenizer(tmp_path)
    for text in TEXTS:
        assert tokenizer.encode(text, add_special_tokens=True) == expected(text)
        assert tokenizer.decode(expected(text)[1:]) == text

    grammar = json.dumps({"grammars": [{"lark_grammar": "start: /[xz]/"}]})
    params = SamplingParams(max_tokens=1, grammar=grammar)
    guide = GuideFactory(tmp_path, load_spec(tmp_path)).make(params, (2,))
    (mask,) = guide.masks([], [])
    allowed = [token for token in range(320) if mask[token // 8] >> token % 8 & 1]
    assert {tokenizer.token_text(token) for token in allowed} == {"x", "z"}


def test_a_grammar_may_end_with_the_tokenizers_eos(tiny_model):
    spec = dataclasses.replace(load_spec(tiny_model), eos_ids=(BOS,))
    grammar = json.dumps({"grammars": [{"lark_grammar": "start: /x*/"}]})
    params = SamplingParams(max_tokens=1, grammar=grammar)
    (mask,) = GuideFactory(tiny_model, spec).make(params, (BOS, EOS)).masks([], [])
    assert mask[EOS // 8] >> EOS % 8 & 1


def test_the_gateway_reads_them_without_torch(tmp_path):
    folders = [tmp_path / "sentencepiece", tmp_path / "tekken"]
    for folder, save in zip(folders, (save_sentencepiece, save_tekken), strict=True):
        folder.mkdir()
        save(folder)
    program = (
        "import pathlib, sys\n"
        "from baton.services.common.no_torch import keep_torch_out\n"
        "keep_torch_out()\n"
        "from baton.services.gateway.prompt.tokenizer import Tokenizer\n"
        "print([Tokenizer(pathlib.Path(folder)).pretrained.eos_token for folder in sys.argv[1:]])"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, *folders], text=True)
    assert printed == "['</s>', '</s>']\n"
