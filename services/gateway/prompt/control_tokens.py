"""Keeps a client's text from becoming a control token, such as `<|im_end|>`, in a chat's prompt.

Before the template runs, a mark is put into each spelling of a control token in the client's
strings. The marks are then taken out of the rendered text and their positions kept. The text is
tokenized whole, and only a stretch in which a marked control token came out is tokenized again, as
plain text. So a chat that spells no control token has exactly the ids of its rendered prompt.
"""

import re
import secrets
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from tokenizers import Encoding, Tokenizer, models

from baton.services.gateway.errors import bad_field
from baton.services.gateway.media_sources import SLOTS, LoadedItem

MAX_MARKS = 65_536
MAX_ITEMS = 500_000  # the most array items in a chat: a template's `tojson` holds the GIL
# A mark says that the character before it came from the client. It is made of digits, which pass
# unchanged through a template's `tojson`, `string` and `upper`. Only its first digit is a 9, so
# neighbouring digits cannot shift a match.
MARK = "9" + "".join(secrets.choice("012345678") for _ in range(19))

_TAG = re.compile(r"<.+>|\[.+\]")
# DeepSeek's bars are full-width, and the token inside its DSML tags has no brackets.
_BARRED_TAG = re.compile(r"<[|\uff5c].+[|\uff5c]>|\uff5c\w+\uff5c")

Span = tuple[int, int]


@dataclass(frozen=True)
class MarkedText:
    """A rendered prompt, and the positions at which the client's text spells a control token."""

    text: str
    marks: list[int] = field(default_factory=list)  # ascending; each is just past a character
    media: tuple[LoadedItem, ...] = ()  # the items whose placeholders it has, in order

    @classmethod
    def parse(cls, rendered: str) -> "MarkedText":
        pieces = rendered.split(MARK)
        return cls("".join(pieces), list(accumulate(map(len, pieces[:-1]))))

    def tail(self, length: int) -> "MarkedText":
        """The last `length` characters, with their marks."""
        cut = max(len(self.text) - length, 0)
        return MarkedText(self.text[cut:], [mark - cut for mark in self.marks if mark > cut])

    def is_marked(self, start: int, end: int) -> bool:
        return bisect_right(self.marks, start) < bisect_right(self.marks, end)


@dataclass
class SplicedEncoding:
    """Stands in for an `Encoding` when a prompt's tokens are joined from several."""

    ids: list[int]
    offsets: list[Span]
    tokens: list[str]

    def __len__(self) -> int:
        return len(self.ids)


class ControlTokens:
    """The special tokens, and the added tokens that are markup without being flagged as special.

    Qwen's `</tool_response>` is of the second kind. Added words and runs of spaces are neither.
    """

    def __init__(self, backend: Tokenizer, template_source: str) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self._added_ids = frozenset(added)
        self._spellings: dict[int, str] = {
            token: entry.content
            for token, entry in added.items()
            if entry.special
            or _BARRED_TAG.fullmatch(entry.content)
            or (_TAG.fullmatch(entry.content) and entry.content in template_source)
        }
        spellings = set(self._spellings.values())
        self._first_characters = _first_characters(spellings)
        self._longest = max(map(len, spellings), default=1)
        tags = [each for each in spellings if not each[0].isalnum()]
        self._beginnings = {tag[:end] for tag in tags for end in range(1, len(tag))}
        self._tag_names = {tag[1:-1] for tag in tags if len(tag) > 2 and not tag[1].isalnum()}
        # A normalizer can make a control token of other characters: NFKC turns a full-width "<"
        # into "<". Such a token has no mark, and is found by its span.
        self._check_always = backend.normalizer is not None and (
            isinstance(backend.model, models.Unigram)
            or any(added[token].normalized for token in self._spellings)
        )
        # A tokenizer that shares the model but has no added tokens, and so reads their text as
        # text.
        self._plain = Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        # Put before a stretch in place of the preceding token, or the stretch may get a leading
        # space.
        self._anchor = f"<{MARK}>"
        self._plain.add_special_tokens([self._anchor])

    def positions(self, text: str, allowed: Collection[str]) -> Iterator[int]:
        """The positions at which `text` needs a mark. They ascend, except for the last few."""
        for match in self._first_characters.finditer(text):
            if not any(text.startswith(each, match.start()) for each in allowed):
                yield match.end()
        # Whatever the template puts next may complete a token, and it may trim the text first.
        end = len(text.rstrip())
        for start in range(max(end - self._longest, 0), end):
            if text[start] in self._beginnings and text[start:end] in self._beginnings:
                yield start + 1

    def is_tag_name(self, key: str) -> bool:
        """True if `key` is a control token once a template writes it as an XML tag."""
        return key in self._tag_names

    def ids(self, prompt: MarkedText, *, add_special_tokens: bool) -> list[int]:
        """The token ids of `prompt`. Quicker than `encode` when nothing is marked."""
        if prompt.marks or self._check_always:
            return list(self.encode(prompt, add_special_tokens=add_special_tokens).ids)
        # Only the batch methods release the GIL.
        (encoding,) = self._backend.encode_batch_fast(
            [prompt.text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def encode(self, prompt: MarkedText, *, add_special_tokens: bool) -> Encoding | SplicedEncoding:
        """The tokens of `prompt`, with their spans in its text."""
        (whole,) = self._backend.encode_batch([prompt.text], add_special_tokens=add_special_tokens)
        if not (prompt.marks or self._check_always):
            return whole
        ids, offsets = [], []
        # The tokens since the last genuine added token, and where their text starts.
        stretch: list[tuple[int, Span]] = []
        start, forged = 0, False
        for token, span in [*zip(whole.ids, whole.offsets, strict=True), (-1, (0, 0))]:
            if token in self._spellings and self._is_forged(prompt, token, span):
                forged = True
            elif token in self._added_ids or span == (0, 0):
                # The post-processor's tokens have the span (0, 0), also after the text.
                end = span[0] if span[1] else len(prompt.text)
                if forged:
                    stretch = list(self._as_text(prompt.text, start, end))
                for each, where in [*stretch, (token, span)]:
                    ids.append(each)
                    offsets.append(where)
                stretch, start, forged = [], span[1], False
            else:
                stretch.append((token, span))
        del ids[-1], offsets[-1]
        names = [self._backend.id_to_token(token) or "" for token in ids]
        return SplicedEncoding(ids, offsets, names)

    def _is_forged(self, prompt: MarkedText, token: int, span: Span) -> bool:
        """True if the control token at `span` comes from the client's text, not the template's."""
        start, end = span
        misspelt = self._spellings[token].strip() not in prompt.text[start:end]
        return end > 0 and (misspelt or prompt.is_marked(start, end))

    def _as_text(self, text: str, start: int, end: int) -> Iterator[tuple[int, Span]]:
        """Tokenizes `text[start:end]` as plain text, giving each token with its span."""
        anchor = self._anchor if start else ""
        (encoding,) = self._plain.encode_batch([anchor + text[start:end]])
        shift = start - len(anchor)
        pairs = list(zip(encoding.ids, encoding.offsets, strict=True))
        for token, (left, right) in pairs[bool(anchor) :]:
            span = (left + shift, right + shift)
            spelling = self._spellings.get(token)
            # An unknown token, for a character that the vocabulary lacks, is not spelt there.
            if spelling and spelling.strip() in self._normalized(text[span[0] : span[1]]):
                # The model's own vocabulary has it too, as a Unigram model's does.
                for character in spelling:
                    yield from ((piece.id, span) for piece in self._plain.model.tokenize(character))
            else:
                yield token, span

    def _normalized(self, text: str) -> str:
        normalizer = self._backend.normalizer
        return text if normalizer is None else str(normalizer.normalize_str(text))


class Marker:
    """Puts marks into the strings of one chat, within limits on their number."""

    def __init__(self, control: ControlTokens) -> None:
        self._control = control
        self._count = self._items = 0

    def mark(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """A copy of a JSON value with marks in its strings and keys, except at `allowed` tokens."""
        if isinstance(value, str):
            return self._insert(value, self._control.positions(value, allowed))
        if isinstance(value, list):
            self._items += len(value)
            if self._items > MAX_ITEMS:
                raise bad_field("messages", f"they and `tools` may hold {MAX_ITEMS} array items")
            return [self.mark(each) for each in value]
        if isinstance(value, dict):
            return {self._mark_key(key): self.mark(each) for key, each in value.items()}
        return value

    def mark_between_slots(self, text: str, allowed: Collection[str]) -> str:
        """Marks each text on its own, since a template may move the media from between them."""
        pieces = SLOTS.split(text)
        pieces[::2] = [self.mark(piece, allowed) for piece in pieces[::2]]
        return "".join(pieces)

    def _mark_key(self, key: Any) -> Any:
        return self._insert(key, [1]) if self._control.is_tag_name(key) else self.mark(key)

    def _insert(self, text: str, positions: Iterable[int]) -> str:
        cuts = []
        for position in positions:
            self._count += 1
            if self._count > MAX_MARKS:
                raise bad_field("messages", f"may spell control tokens {MAX_MARKS} times at most")
            cuts.append(position)
        if not cuts:
            return text
        cuts.sort()
        return MARK.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True))


def _first_characters(words: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each occurrence of one of `words`, overlapping ones too."""
    branches = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first(words)]
    return re.compile("|".join(branches) or "(?!)")


def _any_of(words: Collection[str]) -> str:
    """A pattern in the form of a trie: `re` would try thousands of alternatives one by one."""
    if "" in words:
        return ""
    if len(words) == 1:
        return re.escape(*words)
    branches = [re.escape(first) + _any_of(rests) for first, rests in _by_first(words)]
    return f"(?:{'|'.join(branches)})"


def _by_first(words: Collection[str]) -> Iterable[tuple[str, list[str]]]:
    groups = defaultdict(list)
    for word in words:
        groups[word[0]].append(word[1:])
    return groups.items()
