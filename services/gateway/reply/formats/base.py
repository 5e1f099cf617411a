"""The descriptions from which the reply parser and the grammars learn a model's markup.

Their strings show what the model writes, with placeholders such as `{name}`. The parser takes any
whitespace between tags, and a grammar allows a little where the string has some. A tag such as
`<|this|>` or `[THIS]` may be one token.
"""

import re
from dataclasses import dataclass
from functools import cached_property

# DeepSeek's DSML has one token, between full-width bars, inside each of its tags.
_INNER_TOKEN = re.compile(r"(\uff5c\w+\uff5c)(?= ?\w)")
_TAG = r"</?\uff5c\w+\uff5c ?\w+>?|<[^<>\s{}]+>|\[/?[A-Z_]+\]"
_PIECE = re.compile(rf"({_TAG}|\s+|\{{(?:name|id|arguments|object|key|is_string|value)\}})")


def pieces_of(text: str) -> list[str]:
    """Splits `text` into tags, placeholders, whitespace, and the words between those."""
    return list(filter(None, _PIECE.split(text)))


def around_token(tag: str) -> tuple[str, str, str]:
    """The part of `tag` that may be one token, between the text before and after it."""
    inner = _INNER_TOKEN.search(tag)
    return tag.partition(inner[1]) if inner else ("", tag, "")


def _words(text: str) -> tuple[str, ...]:
    return tuple(piece for piece in pieces_of(text) if not piece.isspace())


def _tags(*texts: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(around_token(tag)[1] for tag in re.findall(_TAG, " ".join(texts))))


@dataclass(frozen=True, kw_only=True)
class Literals:
    """Arguments whose spelling shows their types. Every such notation takes JSON's values too."""

    is_python: bool = False  # `(city='Oslo', hot=True)`
    quote: str = ""  # if set, keys are bare, and a string is raw text between two of these

    @property
    def brackets(self) -> tuple[str, str]:
        return ("(", ")") if self.is_python else ("{", "}")

    @cached_property
    def quotes(self) -> tuple[str, ...]:
        if self.is_python:
            return '"', "'", '"""', "'''"
        return ('"', self.quote) if self.quote else ('"',)


JSON, PYTHON = Literals(), Literals(is_python=True)


@dataclass(frozen=True)
class Tags:
    """Arguments as raw text between tags, whose types come from the tool's schema."""

    # One argument, with `{key}`, `{value}` and one tag after that. `{is_string}`, before the value,
    # is `true` or `false`.
    argument: str

    @cached_property
    def opener(self) -> tuple[str, ...]:
        return _words(self.argument.partition("{value}")[0])

    @cached_property
    def closer(self) -> str:
        return self.argument.partition("{value}")[2].strip()

    @cached_property
    def padding(self) -> str:
        """The whitespace on each side of a value, which is no part of it."""
        return self.argument.partition("{value}")[2].partition(self.closer)[0]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """One way to write a reply's calls: `opening`, each `call` with `separator` between, `closing`.

    A call has `{name}` and then `{arguments}`, and perhaps an `{id}`, which is ignored. Or it has
    `{object}`, which is `{"name": …, "arguments": {…}}`.
    """

    call: str
    opening: str = ""
    separator: str = ""
    closing: str = ""
    syntax: Literals | Tags = JSON
    arguments_key: str = "arguments"  # or "parameters". The parser takes either in an `{object}`
    is_bare: bool = False  # True if no marker announces the calls, so that they must come first

    def __post_init__(self) -> None:
        if not re.search(r"\{object\}|\{name\}.*\{arguments\}", self.call, re.DOTALL):
            raise ValueError(f"{self.call!r} needs {{object}}, or {{name}} and {{arguments}}")
        if self.trigger.startswith("{"):
            raise ValueError(f"{self.call!r} needs a marker before it, or is_bare")
        if isinstance(self.syntax, Tags) and not self.tail:
            raise ValueError(f"{self.call!r} needs a tag after its arguments")

    @cached_property
    def trigger(self) -> str:
        """The word at which the parser starts to read calls. Empty for a bare layout."""
        return "" if self.is_bare else _words(self.opening + self.call)[0]

    @property
    def is_list(self) -> bool:
        """False if each call has a trigger of its own."""
        return bool(self.opening or self.is_bare)

    @cached_property
    def head(self) -> tuple[str, ...]:
        """A call's words up to its arguments, and their placeholder."""
        words = _words(self.call)
        return words[: words.index("{object}" if "{object}" in words else "{arguments}") + 1]

    @cached_property
    def tail(self) -> tuple[str, ...]:
        return _words(self.call)[len(self.head) :]

    @cached_property
    def opening_words(self) -> tuple[str, ...]:
        return _words(self.opening)

    @cached_property
    def separator_words(self) -> tuple[str, ...]:
        return _words(self.separator)

    @cached_property
    def closing_words(self) -> tuple[str, ...]:
        return _words(self.closing)


@dataclass(frozen=True, kw_only=True, eq=False)
class Format:
    """The names of a format, and how a model that uses it is recognised."""

    name: str  # as --tool-call-parser or --reasoning-parser takes it
    aliases: tuple[str, ...] = ()
    template_hint: str = ""  # a regular expression, which is found in such a model's chat template
    token_hint: str = ""  # a token of such a model. It counts if no format's template hint is found
    priority: int = 0  # if several formats' hints match, the highest wins


@dataclass(frozen=True, kw_only=True, eq=False)
class ToolFormat(Format):
    """How a model writes tool calls."""

    layouts: tuple[Layout, ...]  # the usual one first

    @cached_property
    def triggers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.trigger for each in self.layouts if each.trigger))

    @cached_property
    def call_starts(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.head[0] for each in self.layouts))

    @cached_property
    def markers(self) -> tuple[str, ...]:
        texts = []
        for each in self.layouts:
            own = each.syntax.argument if isinstance(each.syntax, Tags) else each.syntax.quote
            texts += [each.opening, each.call, each.separator, each.closing, own]
        return _tags(*texts)


@dataclass(frozen=True, kw_only=True, eq=False)
class ReasoningFormat(Format):
    """How a model sets the reasoning at the start of a reply apart from the rest."""

    start: str
    end: str
    # The tags, if any, around an answer that follows reasoning.
    answer_start: str = ""
    answer_end: str = ""

    @cached_property
    def markers(self) -> tuple[str, ...]:
        return _tags(self.start, self.end, self.answer_start, self.answer_end)
