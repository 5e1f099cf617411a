"""Text to token ids and back. Every method may be called from any thread."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import tokenizers

from baton.models.loading.tokenizer import load_tokenizer
from baton.services.gateway.prompt.infill import Infiller
from baton.services.gateway.reply.detokenizer import REPLACEMENT

# Tokenizing takes some 400 bytes of memory for each token, and each byte of text may be a token.
_UNMEASURED_BYTES = 2**20
_SLICE_CHARACTERS = 2**15
_CUT_TOKENS = 32  # more than a cut through a word adds to the count

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's byte fallback
# A byte-level vocabulary writes the printable bytes of Latin-1 as themselves, and the other bytes,
# in order, as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 0x100)
}


class Tokenizer:
    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self.pretrained = load_tokenizer(folder, trust_remote_code)
        self.backend: tokenizers.Tokenizer = self.pretrained.backend_tokenizer
        self.eos_id: int | None = self.pretrained.eos_token_id
        added = self.backend.get_added_tokens_decoder()
        self.added_ids = {entry.content: token for token, entry in added.items()}
        self.special_texts: dict[int, str] = {
            token: entry.content for token, entry in added.items() if entry.special
        }
        self.special_ids = frozenset(self.special_texts)
        self.infiller = Infiller.of(self.backend)
        self._token_bytes: dict[int, bytes] = {}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch methods release the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def excess_prefix(self, text: str, tokens: int) -> int:
        """How many leading characters can go while `text` still has more than `tokens` tokens.

        It counts slice by slice, in little memory. It gives 0 for a text that is small enough to
        tokenize whole, so it is no exact check of the limit.
        """
        if 4 * len(text) <= _UNMEASURED_BYTES or len(text.encode()) <= max(
            _UNMEASURED_BYTES, tokens
        ):
            return 0
        start = len(text)
        while start and tokens >= 0:
            start, end = max(start - _SLICE_CHARACTERS, 0), start
            tokens -= len(self.encode(text[start:end], add_special_tokens=False)) - _CUT_TOKENS
        return start

    def offsets(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Where in `text` each token of `encode` starts."""
        (encoding,) = self.backend.encode_batch([text], add_special_tokens=add_special_tokens)
        offsets, last_start, last_end = [], 0, 0
        for start, end in encoding.offsets:
            # A span may leave out the token's leading space, and an added token's is (0, 0).
            last_start = max(last_start, min(start, last_end)) if end else last_end
            last_end = max(last_end, end)
            offsets.append(last_start)
        return offsets

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend.decode(list(tokens), skip_special_tokens=False))

    def skipped_ids(self, kept: Iterable[str]) -> frozenset[int]:
        """The ids of the special tokens that a reply's text omits: all but those in `kept`."""
        ids = set(map(self.backend.token_to_id, kept))
        return self.special_ids - ids if ids else self.special_ids

    def token_text(self, token: int) -> str:
        r"""A token's name in log-probabilities. As at OpenAI, half a character is `bytes:\xe7`."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token stands for in the middle of a text."""
        if (data := self._token_bytes.get(token)) is None:
            data = self._token_bytes[token] = self._read_bytes(token)
        return data

    def _read_bytes(self, token: int) -> bytes:
        # Many decoders drop the space before a text's first token, so read a second copy.
        text = self.decode([token, token])[len(self.decode([token])) :]
        if REPLACEMENT in text:  # the decoder has lost bytes that the vocabulary's entry still has
            piece = self.backend.id_to_token(token) or ""
            if match := _BYTE_PIECE.fullmatch(piece):
                return bytes.fromhex(match[1])
            if set(piece) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()
