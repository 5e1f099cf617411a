"""Tokenizers whose checkpoints name a class in their makers' code, in small copies of each form."""

import base64
import io
import json
import subprocess
import sys

import pytest
import sentencepiece

from baton.models.loading.tokenizer import load_tokenizer
from baton.proto.errors import SetupError

CHAT = [{"role": "user", "content": "people pass"}]
TEXTS = ["people philosophy", "a  b\n\n12", "Köln 猫"]


def configure(folder, name, **keys):
    code = {"AutoTokenizer": [f"tokenization_own.{name}", None]}
    config = {"tokenizer_class": name, "auto_map": code} | keys
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def save_ranks(file):
    """A token for each byte, then "12" as 256."""
    tokens = enumerate([*(bytes([byte]) for byte in range(256)), b"12"])
    file.write_bytes(b"".join(b"%s %d\r\n" % (base64.b64encode(t), rank) for rank, t in tokens))


def save_sentencepiece(folder, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["people pass the baton", "a philosophy of relays"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def added(tokens):
    return {str(token): {"content": text, "special": True} for token, text in tokens.items()}


def chat_ids(tokenizer):
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)


def save_qwen(folder, chat_format="chatml"):
    save_ranks(folder / "qwen.tiktoken")
    (folder / "generation_config.json").write_text(json.dumps({"chat_format": chat_format}))
    return configure(folder, "QWenTokenizer")


def test_kimi_has_gaps_between_its_named_tokens_and_splits_before_a_capital(tmp_path):
    save_ranks(tmp_path / "tiktoken.model")
    named = added({257: "[BOS]", 258: "[EOS]", 512: "[PAD]"})
    named["261"] = {"content": "<|tool_call_begin|>", "special": False}
    configure(tmp_path, "TikTokenTokenizer", added_tokens_decoder=named, eos_token="[EOS]")
    tokenizer = load_tokenizer(tmp_path)
    ids = tokenizer.encode("12<|tool_call_begin|><|reserved_token_260|>[PAD]")
    assert (ids, tokenizer.eos_token_id) == ([256, 261, 260, 512], 258)
    assert tokenizer.decode(ids, skip_special_tokens=True) == "12<|tool_call_begin|>"
    text = "fooBar's 猫狗かな1234"
    words = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[slice(*span)] for _, span in words) == "foo|Bar's| |猫狗|かな|123|4"


def test_qwen_splits_digits_composes_accents_and_chats_in_chatml(tmp_path):
    tokenizer = load_tokenizer(save_qwen(tmp_path))
    assert tokenizer.encode("12 o\u0308<|extra_204|>") == [*"12 ö".encode(), 257 + 3 + 204]
    system = [258, *b"system\nYou are a helpful assistant.", 259, 10]
    assert chat_ids(tokenizer) == [
        *system,
        258,
        *b"user\npeople pass",
        259,
        10,
        258,
        *b"assistant\n",
    ]
    assert tokenizer.eos_token_id == 259

    base = load_tokenizer(save_qwen(tmp_path, "raw"))
    assert (base.eos_token_id, base.chat_template) == (257, None)


def test_glm_4_has_tiktokens_format_under_sentencepieces_name(tmp_path):
    save_ranks(tmp_path / "tokenizer.model")
    tokens = {257: "<|endoftext|>", 258: "[gMASK]", 259: "<sop>", 260: "<|user|>"}
    template = "[gMASK]<sop><|user|>\n{{ messages[0].content }}"
    keys = {"eos_token": "<|endoftext|>", "chat_template": template}
    configure(tmp_path, "ChatGLM4Tokenizer", added_tokens_decoder=added(tokens), **keys)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("12 9912") == [258, 259, 256, *b" 9912"]  # digits go in threes
    assert chat_ids(tokenizer) == [258, 259, 260, *b"\npeople pass"]
    assert tokenizer.eos_token_id == 257

    configure(tmp_path, "ChatGLM4Tokenizer", added_tokens_decoder=added(tokens | {300: "<eop>"}))
    with pytest.raises(SetupError, match="ids of added_tokens_decoder"):
        load_tokenizer(tmp_path)


def test_chatglm_finds_no_special_token_inside_a_word(tmp_path):
    encode, prefix = save_sentencepiece(tmp_path).encode, [301, 303]
    tokens = {301: "[gMASK]", 303: "sop", 306: "<|user|>", 307: "<|assistant|>"}
    template = "[gMASK]sop<|user|>\n {{ messages[0].content }}<|assistant|>"
    configure(
        tmp_path, "ChatGLMTokenizer", added_tokens_decoder=added(tokens), chat_template=template
    )
    tokenizer = load_tokenizer(tmp_path)
    for text in TEXTS:
        assert tokenizer.encode(text) == prefix + encode(text)
        assert tokenizer.decode(encode(text)) == text
    assert chat_ids(tokenizer) == [*prefix, 306, *encode("\n"), *encode("people pass"), 307]
    assert tokenizer.eos_token_id == 306


def test_internlm_2_renames_spare_pieces(tmp_path):
    spare = {"user_defined_symbols": ["[UNUSED_TOKEN_145]"], "add_dummy_prefix": False}
    encode = save_sentencepiece(tmp_path, **spare).encode
    tokens = added({1: "<s>", 2: "</s>", 3: "<|im_end|>"})
    keys = {"added_tokens_decoder": tokens, "add_bos_token": True, "bos_token": "<s>"}
    tokenizer = load_tokenizer(configure(tmp_path, "InternLM2Tokenizer", **keys))
    for text in TEXTS:
        assert tokenizer.encode(f"{text}<|im_end|>\n") == [1, *encode(text), 3, *encode("\n")]


def test_baichuan_has_no_bos_and_marks_turns_with_reserved_pieces(tmp_path):
    spare = {"user_defined_symbols": ["<reserved_106>"], "add_dummy_prefix": False}
    encode = save_sentencepiece(tmp_path, **spare).encode
    eos = {"__type": "AddedToken", "content": "</s>", "normalized": True, "single_word": True}
    configure(tmp_path, "BaichuanTokenizer", add_bos_token=False, eos_token=eos)
    tokenizer = load_tokenizer(tmp_path)
    for text in TEXTS:
        assert tokenizer.encode(f"<reserved_106>{text}") == [3, *encode(text)]
    assert tokenizer.eos_token_id == 2


def test_the_gateway_reads_them_without_torch(tmp_path):
    program = """if True:
        import pathlib, sys
        from baton.services.common.no_torch import keep_torch_out
        keep_torch_out()
        from baton.services.gateway.prompt.tokenizer import Tokenizer
        print(Tokenizer(pathlib.Path(sys.argv[1])).eos_id)"""
    assert subprocess.check_output([sys.executable, "-c", program, save_qwen(tmp_path)]) == b"259\n"
