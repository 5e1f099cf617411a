"""Loads a checkpoint's tokenizer. Everything that needs token ids gets it from here."""

import json
import tempfile
from pathlib import Path
from typing import Any

from baton.models.loading.remote_code import named_classes
from baton.proto.errors import SetupError

# These need the class that tokenizer_config.json names, to know how text is split.
_TIKTOKEN_FILES = {"qwen.tiktoken": "QWenTokenizer", "tiktoken.model": "TikTokenTokenizer"}
# Each of these describes a whole tokenizer. The first that a checkpoint has is used.
TOKENIZER_FILES = ("tokenizer.json", "tekken.json", "tokenizer.model", *_TIKTOKEN_FILES)
# In the folder of a GGUF model whose tokenizer Baton cannot build, this file says why.
NO_TOKENIZER = "no_tokenizer.txt"
# Tokens 0 to 19 of the first tekken.json files (Mistral NeMo, Pixtral), which do not list them.
_TEKKEN_SPECIAL_TOKENS = """
<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT]
[/SYSTEM_PROMPT] [TOOL_CONTENT]
"""


def tokenizer_file(folder: Path) -> Path | None:
    """The first of `TOKENIZER_FILES` that `folder` has."""
    return next((folder / name for name in TOKENIZER_FILES if (folder / name).is_file()), None)


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    """A `transformers` tokenizer, whose `backend_tokenizer` neither pads nor truncates."""
    try:
        tokenizer = _load(folder, trust_remote_code)
        backend = tokenizer.backend_tokenizer
        _name_special_tokens(tokenizer, folder / "config.json")
    except Exception as error:  # tokenizers raises the base class
        raise SetupError(
            f"no usable tokenizer in {folder}; name one with --tokenizer ({error})"
        ) from error
    # Given a config.json and no tokenizer files, transformers makes up an empty tokenizer.
    special = sum(entry.special for entry in backend.get_added_tokens_decoder().values())
    if backend.get_vocab_size(with_added_tokens=False) <= special:
        raise SetupError(f"no tokenizer files in {folder}; name a source with --tokenizer")
    # A tokenizer.json may have been saved with either of these on.
    backend.no_truncation()
    backend.no_padding()
    return tokenizer


def _load(folder: Path, trust_remote_code: bool) -> Any:
    # Imported late, so that the gateway can first keep transformers from importing torch.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    from baton.models.loading.makers_tokenizers import load_stand_in
    from baton.models.loading.sentencepiece import read_sentencepiece

    if (folder / NO_TOKENIZER).is_file():
        raise ValueError((folder / NO_TOKENIZER).read_text("utf-8"))
    # Of a checkpoint's own classes, only a fast one has the `backend_tokenizer` that Baton uses.
    own_classes = named_classes(folder, "tokenizer_config.json").get("AutoTokenizer", [])
    if trust_remote_code and any(own_classes[1:]):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    if (file := tokenizer_file(folder)) is None:  # such as vocab.json with merges.txt
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # AutoTokenizer would pick a class such as GPT2Tokenizer, which keeps the file's vocabulary but
    # splits text by rules of its own. The model was trained on other ids than those.
    load = PreTrainedTokenizerFast.from_pretrained
    if file.name == "tokenizer.json":
        return load(folder)
    if (tokenizer := load_stand_in(folder)) is not None:
        return tokenizer
    if name := _TIKTOKEN_FILES.get(file.name):
        raise ValueError(f"{file.name} needs a tokenizer_config.json that names {name}")
    if file.name == "tokenizer.model":
        tokenizer = read_sentencepiece(file)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            tekken = _with_special_tokens(file, Path(scratch))
            tokenizer = load(folder, vocab_file=str(tekken), bos_token="<s>", eos_token="</s>")
    # Neither format says whether a text begins with BOS. Llama's, Mistral's and Gemma's do.
    if "add_bos_token" not in tokenizer.init_kwargs:
        tokenizer.add_bos_token = True
    return tokenizer


def _with_special_tokens(tekken: Path, scratch: Path) -> Path:
    """`tekken` if it lists its special tokens, or else a copy in `scratch` that does."""
    content = json.loads(tekken.read_bytes())
    if content.get("special_tokens"):
        return tekken
    names = enumerate(_TEKKEN_SPECIAL_TOKENS.split())
    content["special_tokens"] = [{"rank": rank, "token_str": name} for rank, name in names]
    copy = scratch / tekken.name
    copy.write_text(json.dumps(content))
    return copy


def _name_special_tokens(tokenizer: Any, config_file: Path) -> None:
    """Takes BOS and EOS from config.json if the tokenizer's files name none, as GPT-2's don't."""
    config = json.loads(config_file.read_bytes()) if config_file.is_file() else {}
    for name in ("bos_token", "eos_token"):
        if getattr(tokenizer, name) is None and isinstance(token := config.get(f"{name}_id"), int):
            setattr(tokenizer, name, tokenizer.added_tokens_decoder.get(token))
