"""Presents a GGUF model as a checkpoint's folder: the usual small files, and links to its parts.

So only the first service of a host reads the vocabulary, and nothing else needs to know GGUF.
"""

import contextlib
import hashlib
import json
import secrets
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from huggingface_hub import constants

from baton.models.loading.gguf.configs import read_model_config
from baton.models.loading.gguf.header import File, Header, read_header
from baton.models.loading.gguf.keys import Keys
from baton.models.loading.gguf.names import FIRST_LINK, part_names
from baton.models.loading.gguf.vocabulary import Vocabulary
from baton.models.loading.tokenizer import NO_TOKENIZER
from baton.proto.errors import SetupError

FORMAT_VERSION = 1  # of all that is written here. Folders of another version are not seen.
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING["repetition_penalty"] = "penalty_repeat"


def cache_entry(*facts: object) -> Path:
    name = hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
    return Path(constants.HF_ASSETS_CACHE, "baton", f"gguf-v{FORMAT_VERSION}", name).absolute()


def describe(identity: object, parts: Callable[[], Sequence[File]]) -> Path:
    """The folder of the model whose bytes `identity` stands for. It is made if it is absent."""
    if (folder := cache_entry(identity)).exists():
        return folder
    files = _small_files(read_header(parts()))
    draft = folder.with_suffix(f".{secrets.token_hex(8)}")
    try:
        draft.mkdir(parents=True)
        for name, text in files.items():
            (draft / name).write_text(text, "utf-8")
        draft.rename(folder)  # in one step, since the services of a host race to make it
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        if not folder.exists():
            raise SetupError(f"a GGUF model needs to write in HF_HOME: {error}") from error
    return folder


def link_parts(folder: Path, parts: Sequence[Path]) -> None:
    names = part_names(FIRST_LINK.format(len(parts)))
    for name, part in reversed(list(zip(names, parts, strict=True))):  # the first one is sought
        try:
            with contextlib.suppress(FileExistsError):
                (folder / name).symlink_to(part)
        except OSError as error:
            raise SetupError(f"a GGUF model needs to write in HF_HOME: {error}") from error


def _small_files(header: Header) -> dict[str, str]:
    config, vocabulary = read_model_config(header), Vocabulary(header)
    config["bos_token_id"], config["pad_token_id"] = vocabulary.role_id("bos"), None
    config["eos_token_id"] = vocabulary.end_ids() or None
    sampling = Keys(header, "general.sampling")
    defaults = {name: sampling.get(key, float, None) for name, key in _SAMPLING.items()}
    defaults["top_k"] = sampling.get("top_k", int, None)
    objects = {
        "config.json": config,
        "generation_config.json": {name: v for name, v in defaults.items() if v is not None},
    }
    try:
        files = {"tokenizer.json": vocabulary.tokenizer().to_str()}
        objects["tokenizer_config.json"] = vocabulary.config()
    except SetupError as error:  # --tokenizer may name another
        files = {NO_TOKENIZER: str(error)}
    return files | {name: json.dumps(each, sort_keys=True) for name, each in objects.items()}
