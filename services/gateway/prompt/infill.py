"""Fill-in-the-middle: the prompt with which a code model writes what lies between two texts."""

from typing import NamedTuple, Self

from tokenizers import Tokenizer

from baton.services.gateway.prompt.control_tokens import ControlTokens, MarkedText


class InfillFormat(NamedTuple):
    """The tokens before the prefix, before the suffix, and before the answer."""

    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False


FORMATS = (
    InfillFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    InfillFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    InfillFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    # DeepSeek, whose bars are full-width
    InfillFormat("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),
    InfillFormat("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    InfillFormat("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", True),  # Seed-Coder
    InfillFormat("[PREFIX]", "[SUFFIX]", None, True),  # Codestral
)
# Besides EOS and a format's own tokens, a model may end the middle with one of these.
_ENDS = (
    "▁<EOT>",
    "<|endoftext|>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
    "<|fim_pad|>",
)
_GUARD = "\u2603"  # a character that merges with no other


class Infiller:
    """Builds the prompts of one tokenizer. Text that spells a control token stays text."""

    def __init__(self, backend: Tokenizer, layout: InfillFormat) -> None:
        self._layout = layout
        markers = [marker for marker in layout[:3] if isinstance(marker, str)]
        self._control = ControlTokens(backend, " ".join([*markers, *_ENDS]))
        found = {marker: backend.token_to_id(marker) for marker in (*markers, *_ENDS)}
        self._ids = {marker: token for marker, token in found.items() if token is not None}
        self.stop_ids: tuple[int, ...] = tuple(self._ids.values())
        sample = backend.encode("a")
        self._opening: list[int] = sample.ids[: sample.special_tokens_mask.index(0)]  # such as BOS
        # SentencePiece puts a space before a text. The makers keep that of the prefix only.
        adds_space = sample.tokens[len(self._opening)].startswith(("▁", "Ġ"))
        self._guard = self._as_text(_GUARD) if adds_space else []

    @classmethod
    def of(cls, backend: Tokenizer) -> Self | None:
        """The infiller for a tokenizer, or None if its vocabulary has the tokens of no format."""
        for layout in FORMATS:
            markers = (marker for marker in layout[:3] if isinstance(marker, str))
            if None not in map(backend.token_to_id, markers):
                return cls(backend, layout)
        return None

    def ids(self, prefix: str, suffix: str, *, add_special_tokens: bool) -> list[int]:
        layout, token = self._layout, self._ids.__getitem__
        before = [token(layout.prefix), *self._as_text(prefix)]
        after = [token(layout.suffix), *self._without_space(suffix)]
        return [
            *(self._opening if add_special_tokens else ()),
            *(after + before if layout.suffix_first else before + after),
            *([token(layout.middle)] if layout.middle else ()),
        ]

    def _as_text(self, text: str) -> list[int]:
        marks = sorted(self._control.positions(text, ()))
        return self._control.ids(MarkedText(text, marks), add_special_tokens=False)

    def _without_space(self, text: str) -> list[int]:
        if guard := self._guard:
            ids = self._as_text(_GUARD + text)
            if ids[: len(guard)] == guard:
                return ids[len(guard) :]
        return self._as_text(text)
