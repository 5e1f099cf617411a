"""Reads a vocabulary in tiktoken's format, without that package."""

import base64
from pathlib import Path

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        lines = (line.split() for line in Path(tiktoken_url).read_bytes().splitlines())
        return {base64.b64decode(token): int(rank) for token, rank in filter(None, lines)}


def read_tiktoken(file: Path, pattern: str) -> Tokenizer:
    """Builds a tokenizer from a vocabulary in tiktoken's format.

    `file` has a token in base64 and its id on each line. `pattern` splits text into words.
    """
    return _Converter(str(file), pattern).converted()  # type: ignore[no-untyped-call]
