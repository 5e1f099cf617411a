"""Builds the tokenizer that a GGUF file describes, so that it gives llama.cpp's ids."""

from functools import cached_property
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from baton.models.loading.gguf.header import Header
from baton.models.loading.gguf.keys import Keys

_SPACE = "▁"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))


def _gpt4(digits: str, letter: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|\p{{N}}{digits}|{signs}|{_BLANKS}"


def _by_case(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


class _Words(NamedTuple):
    """How a byte-level vocabulary splits text into words. A file has only a name for that."""

    patterns: tuple[str, ...]  # they apply one after the other
    keeps_whole: bool = False  # True if a word that is a token needs no merges
    adds_bos: bool = False  # unless the file says


_SPLITS = {
    "gpt-2 phi-2 mpt olmo": _Words((_GPT2,)),
    "smollm starcoder refact": _Words((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral": _Words((_gpt4("{1,3}"),), True, True),
    "dbrx smaug-bpe": _Words((_gpt4("{1,3}"),)),
    "qwen2 deepseek-r1-qwen": _Words((_gpt4(""),)),
    "qwen35": _Words((_gpt4("", r"\p{L}\p{M}"),)),
    "tekken": _Words((_by_case("", ""),), True, True),
    "gpt-4o": _Words((_by_case("{1,3}", f"{_CONTRACTION}?"),)),
}
_WORDS = {name: words for names, words in _SPLITS.items() for name in names.split()}
# A file names one token that ends a reply, where the model's generation_config.json had several.
_ENDS = """
<|endoftext|> <|end_of_text|> <|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <eos>
<end_of_turn> <turn|> <|tool_response>
"""
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header, self._keys = header, Keys(header, "tokenizer.ggml")
        self._model = self._keys.get("model", str, "none")
        self._tokens = self._keys.get("tokens", list[str], [])
        self._types = self._by_token("token_type", int, TokenType.NORMAL)

    def role_id(self, role: str) -> int | None:
        """The id of the file's token for a role such as "bos"."""
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._model == "llama" else {}
        token = self._keys.get(f"{role}_token_id", int, usual.get(role, -1))
        return token if 0 <= token < len(self._tokens) else None

    def end_ids(self) -> list[int]:
        """The tokens that end a reply."""
        ends = {text: self._added[text] for text in _ENDS.split() if text in self._added}
        if "<|return|>" in ends:  # gpt-oss, in whose replies it only parts the messages
            ends.pop("<|end|>", None)
        named = [self.role_id(role) for role in ("eos", "eot", "eom")]
        return [each for each in dict.fromkeys([*named, *ends.values()]) if each is not None]

    def config(self) -> dict[str, Any]:
        """The contents of tokenizer_config.json."""
        ids = {f"{name}_token": self.role_id(role) for name, role in _ROLES.items()}
        config: dict[str, Any] = {
            name: self._tokens[token] for name, token in ids.items() if token is not None
        }
        # A token that is named here becomes special, and some files pad with an ordinary "!".
        for name in ("unk_token", "pad_token"):
            if config.get(name) not in self._added:
                config.pop(name, None)
        keys, prefix = Keys(self._header, "tokenizer"), "chat_template"
        names = {name: f"{prefix}.{name}" for name in keys.get(f"{prefix}s", list[str], [])}
        if keys.raw(prefix):
            names["default"] = prefix
        named = [{"name": name, "template": keys.get(key, str)} for name, key in names.items()]
        if named:
            config[prefix] = named[0]["template"] if list(names) == ["default"] else named
        return config

    def tokenizer(self) -> Tokenizer:
        """Builds the tokenizer. Raises SetupError for a kind that Baton does not know."""
        if self._model == "gpt2":
            tokenizer, adds_bos = self._byte_level()
        elif self._model in ("llama", "gemma4"):
            tokenizer, adds_bos = self._sentencepiece(), True
        else:
            raise self._keys.refusal("model", "only gpt2, llama and gemma4 are")
        # Phi-3's added tokens swallow the blanks after them, and only its name tells of that.
        name = Keys(self._header, "general").get("name", str, "").lower()
        strips = "phi3" in name.replace("-", "")
        tokenizer.add_tokens(
            [
                AddedToken(
                    text,
                    rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
                    normalized=False,
                    special=self._types[token] in _SPECIAL,
                )
                for text, token in self._added.items()
            ]
        )
        # Some files of Gemma 4 wrongly say that it takes no BOS.
        adds_bos = self._keys.get("add_bos_token", bool, adds_bos) or self._model == "gemma4"
        self._frame(tokenizer, adds_bos, self._keys.get("add_eos_token", bool, False))
        return tokenizer

    def _by_token(self, name: str, kind: Any, default: float) -> list[Any]:
        values: list[Any] = self._keys.get(name, list[kind], [default] * len(self._tokens))
        if len(values) < len(self._tokens):
            raise self._keys.refusal(name, f"there are {len(self._tokens)} tokens")
        return values

    @cached_property
    def _added(self) -> dict[str, int]:
        """The tokens that are found in a text before it is split."""
        kinds = (*_SPECIAL, TokenType.USER_DEFINED)
        return {text: at for text, at in self._ids.items() if text and self._types[at] in kinds}

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Each token's id, without those that only pad the vocabulary to the embedding's size."""
        count = len(self._tokens)
        while count and self._types[count - 1] == TokenType.UNUSED:
            count -= 1
        ids = {text: token for token, text in enumerate(self._tokens[:count])}
        if len(ids) < count:
            raise self._keys.refusal("tokens", "some occur twice")
        return ids

    def _listed_merges(self) -> list[tuple[str, str]]:
        ids, merges = self._ids, self._keys.get("merges", list[str])
        pairs = ((each[: (cut := each.find(" ", 1))], each[cut + 1 :]) for each in merges)
        return [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]

    def _scored_merges(self) -> list[tuple[str, str]]:
        """BPE merges in the order of SentencePiece's scores.

        SentencePiece joins the two neighbours that make the token with the highest score.
        """
        ids, scores = self._ids, self._by_token("scores", float, 0)
        plain = (text for text, token in ids.items() if self._types[token] == TokenType.NORMAL)
        return [
            (text[:cut], text[cut:])
            # Runs of spaces all have one score, and the leftmost grows first: so the longest.
            for text in sorted(plain, key=lambda each: (-scores[ids[each]], -_blanks(each)))
            for cut in range(len(text) - 1, 0, -1)
            if text[:cut] in ids and text[cut:] in ids
        ]

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        if (words := _WORDS.get(self._keys.get("pre", str, ""))) is None:
            raise self._keys.refusal("pre", f"only {', '.join(_WORDS)} are")
        model = models.BPE(self._ids, self._listed_merges(), ignore_merges=words.keeps_whole)
        tokenizer = Tokenizer(model)
        splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in words.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer, words.adds_bos

    def _sentencepiece(self) -> Tokenizer:
        is_scored, unknown = self._model == "llama", self.role_id("unknown")
        merges = self._scored_merges() if is_scored else self._listed_merges()
        options = {} if unknown is None else {"unk_token": self._tokens[unknown]}
        tokenizer = Tokenizer(models.BPE(self._ids, merges, byte_fallback=True, **options))
        before: list[Any] = [normalizers.Replace(" ", _SPACE)]
        after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._keys.get("add_space_prefix", bool, is_scored):
            before, after = [normalizers.Prepend(_SPACE), *before], [*after, decoders.Strip(" ", 1)]
        tokenizer.normalizer = normalizers.Sequence(before)
        tokenizer.decoder = decoders.Sequence(after)
        return tokenizer

    def _frame(self, tokenizer: Tokenizer, adds_bos: bool, adds_eos: bool) -> None:
        wanted = {"bos": adds_bos, "eos": adds_eos}
        ids = {role: self.role_id(role) for role in wanted if wanted[role]}
        known = {role: token for role, token in ids.items() if token is not None}
        single = [piece for piece in ("bos", "$A", "eos") if piece in (*known, "$A")]
        special = [
            {"id": role, "ids": [token], "tokens": [self._tokens[token]]}
            for role, token in known.items()
        ]
        tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=special)


def _blanks(text: str) -> int:
    return 0 if text.strip(_SPACE) else len(text)
