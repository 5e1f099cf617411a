"""Reads a SentencePiece model."""

from pathlib import Path
from typing import Any

from tokenizers import decoders, normalizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import SentencePieceExtractor


def read_sentencepiece(file: Path) -> Any:
    """A `transformers` tokenizer, which also follows any tokenizer_config.json beside `file`."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(file.parent, vocab_file=str(file))
    backend = tokenizer.backend_tokenizer
    # Most models put a space before each text. transformers 5.17 leaves that step out.
    if backend.pre_tokenizer is None and _adds_a_space(file):
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), backend.normalizer])
        backend.decoder = decoders.Sequence(
            [backend.decoder, decoders.Fuse(), decoders.Strip(" ", 1)]
        )
    return tokenizer


def _adds_a_space(file: Path) -> bool:
    return bool(SentencePieceExtractor(str(file)).proto.normalizer_spec.add_dummy_prefix)
