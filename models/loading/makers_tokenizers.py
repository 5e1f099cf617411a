"""Stands in for tokenizer classes in makers' code, which know things that no file states."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers, processors
from transformers import PreTrainedTokenizerFast

from baton.models.loading.config_files import read_config
from baton.models.loading.sentencepiece import read_sentencepiece
from baton.models.loading.tiktoken import read_tiktoken

# GPT-4's way to split text. Qwen's differs only in taking digits one by one.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Kimi's way: a run of Chinese is a word, and other words also end before a capital.
_UPPER, _LOWER = (
    rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_KIMI_WORDS = (
    rf"\p{{Han}}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CHATML = (
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}{% endif %}"
    "{% for each in messages %}"
    "{{ '<|im_start|>' + each.role + '\n' + each.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_GLM_PREFIX = ("[gMASK]", "<sop>")

_Config = dict[str, Any]  # tokenizer_config.json


def load_stand_in(folder: Path) -> Any:
    """A tokenizer for the class that tokenizer_config.json names, or None if Baton has none."""
    if not (folder / "tokenizer_config.json").is_file():
        return None
    config = read_config(folder, "tokenizer_config.json")
    if not (load := _STAND_INS.get(str(config.get("tokenizer_class")))):
        return None
    if (template := folder / "chat_template.jinja").is_file():
        config["chat_template"] = template.read_text("utf-8-sig")
    tokenizer = load(folder, config)
    tokenizer.name_or_path = str(folder)
    return tokenizer


def _qwen(folder: Path, config: _Config) -> Any:
    if config.get("extra_vocab_file"):
        raise ValueError("extra_vocab_file is not supported")
    backend = read_tiktoken(folder / "qwen.tiktoken", _WORDS.replace("{1,3}", ""))
    backend.normalizer = normalizers.NFC()
    extras = (f"<|extra_{index}|>" for index in range(205))
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *extras])
    template = config.get("chat_template")
    if not template and (folder / "generation_config.json").is_file():
        is_chat = read_config(folder, "generation_config.json").get("chat_format") == "chatml"
        template = _CHATML if is_chat else None
    return _wrapped(backend, "<|im_end|>" if template else "<|endoftext|>", template)


def _chatglm(folder: Path, config: _Config) -> Any:
    """The tokenizer of ChatGLM 2 and 3: SentencePiece, and nine more tokens after its last."""
    # The makers spell two of them "sop" and "eop", which would be found inside of words. So the
    # file is read apart from the config, and they get GLM-4's spelling.
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copy(folder / "tokenizer.model", scratch)
        backend = read_sentencepiece(Path(copy)).backend_tokenizer
    roles = (f"<|{role}|>" for role in ("system", "user", "assistant", "observation"))
    backend.add_special_tokens(["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>", *roles])
    _start_with_glm_prefix(backend)
    template = (config.get("chat_template") or "").replace("[gMASK]sop", "".join(_GLM_PREFIX))
    # ChatGLM 3 ends a reply by opening the user's turn. config.json has the EOS of a plain text.
    return _wrapped(backend, "<|user|>", template or None)


def _glm4(folder: Path, config: _Config) -> Any:
    """The tokenizer of GLM-4, whose tokenizer.model is in tiktoken's format."""
    backend = read_tiktoken(folder / "tokenizer.model", _WORDS)
    added = {int(token): each["content"] for token, each in config["added_tokens_decoder"].items()}
    backend.add_special_tokens([added[token] for token in sorted(added)])
    if any(backend.token_to_id(text) != token for token, text in added.items()):
        raise ValueError("the ids of added_tokens_decoder do not follow those of tokenizer.model")
    _start_with_glm_prefix(backend)
    return _wrapped(backend, config.get("eos_token"), config.get("chat_template"))


def _kimi(folder: Path, config: _Config) -> Any:
    """The tokenizer of Kimi and Moonlight. 256 ids follow the file's, and the config names some."""
    backend = read_tiktoken(folder / "tiktoken.model", _KIMI_WORDS)
    named = {int(token): each for token, each in config["added_tokens_decoder"].items()}
    first = backend.get_vocab_size()
    for token in range(first, max(first + 255, *named) + 1):
        entry = named.get(token, {"content": f"<|reserved_token_{token}|>"})
        is_special = entry.get("special", True)  # the markers of tool calls are not
        backend.add_tokens([AddedToken(entry["content"], normalized=False, special=is_special)])
    if any(backend.token_to_id(each["content"]) != token for token, each in named.items()):
        raise ValueError("the ids of added_tokens_decoder do not follow those of tiktoken.model")
    return _wrapped(backend, config.get("eos_token"), config.get("chat_template"))


def _start_with_glm_prefix(backend: Tokenizer) -> None:
    ids = [(text, backend.token_to_id(text)) for text in _GLM_PREFIX]
    backend.post_processor = processors.TemplateProcessing([*_GLM_PREFIX, "$A"], special_tokens=ids)


def _wrapped(backend: Tokenizer, eos: str | None, template: str | None) -> Any:
    wrap: Any = PreTrainedTokenizerFast
    return wrap(tokenizer_object=backend, eos_token=eos, chat_template=template)


_STAND_INS: Mapping[str, Callable[[Path, _Config], Any]] = {
    "ChatGLM4Tokenizer": _glm4,
    "ChatGLMTokenizer": _chatglm,
    "QWenTokenizer": _qwen,
    "TikTokenTokenizer": _kimi,
}
