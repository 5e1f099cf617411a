"""Text to token ids and back. Every method may be called from any thread."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import tokenizers

from baton.proto.errors import SetupError


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        # Imported late, so that the gateway can first keep transformers from importing torch.
        from transformers import AutoTokenizer

        try:
            self.pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.backend: tokenizers.Tokenizer = self.pretrained.backend_tokenizer
        except Exception as error:  # tokenizers raises the base class
            raise SetupError(
                f"no usable tokenizer in {folder}; name one with --tokenizer ({error})"
            ) from error
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        # Given a config.json and no tokenizer files, transformers makes up an empty tokenizer.
        if self.backend.get_vocab_size() <= len(self.special_ids):
            raise SetupError(f"no tokenizer files in {folder}; name a source with --tokenizer")
        # A tokenizer.json may have been saved with either of these on.
        self.backend.no_truncation()
        self.backend.no_padding()
        self.added_ids = {entry.content: token for token, entry in added.items()}
        self._token_texts: dict[int, str] = {}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch methods release the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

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
        """The special tokens, less those that read as one of `kept`."""
        ids = set(map(self.backend.token_to_id, kept))
        return self.special_ids - ids if ids else self.special_ids

    def token_text(self, token: int) -> str:
        """How one token reads in the middle of a text."""
        if (text := self._token_texts.get(token)) is None:
            # Many decoders drop the space before a text's first token, so read a second copy.
            text = self.decode([token, token])[len(self.decode([token])) :]
            self._token_texts[token] = text
        return text
