"""Tokenizes many texts, or pairs of them, and cuts them without losing their special tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenizers import Encoding

from baton.services.gateway.prompt.tokenizer import Tokenizer

# Tokenizing takes some 400 bytes of memory for each token, so texts go in batches of this size.
_BATCH_CHARACTERS = 2**19
_UNMEASURED_CHARACTERS = 4096
_CUT_TOKENS = 128  # more than a cut through a word changes


class Tokenized(NamedTuple):
    ids: list[int]
    first_text: int | None = None  # in a pair, how many tokens have the first text's type


@dataclass(frozen=True)
class Truncator:
    tokenizer: Tokenizer
    room: int  # the most tokens that the model reads
    limit: int | None  # to which an input is cut. With None it stays whole, or longer than `room`
    keeps_end: bool

    def texts(self, texts: Sequence[str], add_special_tokens: bool) -> Iterator[Tokenized]:
        for batch in _batches([(self.bounded(text),) for text in texts]):
            for encoding in self.tokenizer.backend.encode_batch_fast(
                [text for (text,) in batch], add_special_tokens=add_special_tokens
            ):
                if self.limit is None or len(encoding) <= self.limit:
                    yield Tokenized(encoding.ids)
                else:
                    kept = self.limit - encoding.sequence_ids.count(None)
                    yield Tokenized(self._cut(encoding.ids, encoding, [max(kept, 0)]))

    def pairs(self, pairs: Sequence[tuple[str, str]], most: tuple[int, int]) -> Iterator[Tokenized]:
        """Cuts each text to its `most` (0 is any), and then the longer, as transformers does."""
        bounded = {text: self.bounded(text) for text in {text for pair in pairs for text in pair}}
        for batch in _batches([(bounded[first], bounded[second]) for first, second in pairs]):
            for encoding in self.tokenizer.backend.encode_batch_fast(batch):
                owners = encoding.sequence_ids
                kept = [min(owners.count(n), most[n] or len(owners)) for n in (0, 1)]
                if self.limit is not None:
                    left, shorter = max(self.limit - owners.count(None), 0), int(kept[1] < kept[0])
                    if sum(kept) > left:
                        kept[shorter] = min(kept[shorter], left // 2)
                        kept[1 - shorter] = left - kept[shorter]
                types = self._cut(encoding.type_ids, encoding, kept)
                yield Tokenized(self._cut(encoding.ids, encoding, kept), types.count(0))

    def ids(self, ids: list[int]) -> Tokenized:
        return Tokenized(ids[-self.limit :] if self.limit and self.keeps_end else ids[: self.limit])

    def shortened(self, text: str, tokens: int) -> str:
        """As much of `text` as has that many tokens."""
        text = self.bounded(text)
        (encoding,) = self.tokenizer.backend.encode_batch([text], add_special_tokens=False)
        if len(spans := encoding.offsets) <= tokens or tokens < 1:
            return text if tokens > 0 else ""
        return text[spans[-tokens - 1][1] :] if self.keeps_end else text[: spans[tokens][0]]

    def bounded(self, text: str) -> str:
        """`text`, or an end of it that has more tokens than `room`, and is quicker to read."""
        size = max(self.room, _UNMEASURED_CHARACTERS)
        while size < len(text):
            part = text[-size:] if self.keeps_end else text[:size]
            if len(self.tokenizer.encode(part, add_special_tokens=False)) > self.room + _CUT_TOKENS:
                return part
            size *= 2
        return text

    def _cut(self, values: list[int], encoding: Encoding, kept: list[int]) -> list[int]:
        """Cuts `values`, one for each token, so that each text keeps that many."""
        owners = encoding.sequence_ids
        for text in reversed(range(len(kept))):
            if (excess := owners.count(text) - kept[text]) > 0:
                start = owners.index(text) + (0 if self.keeps_end else kept[text])
                del values[start : start + excess]
        return values


def _batches(inputs: Sequence[tuple[str, ...]]) -> Iterator[list[tuple[str, ...]]]:
    batch, size = [], 0
    for texts in inputs:
        batch.append(texts)
        if (size := size + sum(map(len, texts))) > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
