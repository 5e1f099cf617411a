"""Whisper's control tokens: how a task is asked for, and how an answer divides into segments."""

from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from baton.models.families.encoder_decoder import SAMPLES_A_ROW
from baton.models.loading.config_files import read_config
from baton.proto.errors import SetupError
from baton.proto.sampling import MAX_LOGPROBS, Ban, Processor, SamplingParams
from baton.services.gateway.errors import bad_field
from baton.services.gateway.prompt.tokenizer import Tokenizer

_HINT_CHARACTERS = 4096  # more than the tokens that are kept of a hint can hold


class _Config(Struct):
    """Whisper's settings, from config.json and generation_config.json."""

    max_source_positions: int = 1500
    max_target_positions: int = 448
    vocab_size: int = 51865
    is_multilingual: bool | None = None
    max_initial_timestamp_index: int = 50
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []


class Stretch(NamedTuple):
    """Text within a window. Times are in samples, and `end` is None if the text breaks off."""

    start: int
    end: int | None
    tokens: list[int]


class Whisper:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        fields = read_config(folder)
        if (folder / "generation_config.json").exists():
            fields |= read_config(folder, "generation_config.json")
        self._tokenizer, ids = tokenizer, tokenizer.added_ids
        try:
            given = {name: value for name, value in fields.items() if value is not None}
            self._config = config = msgspec.convert(given, _Config)
            self.start, self.end = ids["<|startoftranscript|>"], ids["<|endoftext|>"]
            self._hint, self._untimed = ids["<|startofprev|>"], ids["<|notimestamps|>"]
            self._tasks = {task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")}
        except (KeyError, msgspec.ValidationError) as error:
            raise SetupError(f"{folder} lacks what Whisper needs: {error}") from error
        self.no_speech = self._untimed - 1  # checkpoints differ in its name
        self.num_rows = config.max_source_positions
        self.window = self.num_rows * SAMPLES_A_ROW
        self.is_multilingual = config.is_multilingual
        if self.is_multilingual is None:
            self.is_multilingual = config.vocab_size >= _Config().vocab_size
        known = _languages().LANGUAGES if self.is_multilingual else ["en"]
        self.languages = {code: ids[f"<|{code}|>"] for code in known if f"<|{code}|>" in ids}

    def language_code(self, name: str) -> str:
        """The code for a client's "de", "de-CH" or "German"."""
        code: str = _languages().TO_LANGUAGE_CODE.get(name.lower(), name.lower().partition("-")[0])
        if code not in self.languages:
            raise bad_field("language", f"must be one of {', '.join(sorted(self.languages))}")
        return code

    @staticmethod
    def language_name(code: str) -> str:
        return str(_languages().LANGUAGES.get(code, ""))

    def hint_tokens(self, text: str) -> list[int]:
        """The tokens that present `text` as what was said before. Only its end is kept."""
        # The space keeps a client's text from spelling a control token.
        if not (text := text.strip()[-_HINT_CHARACTERS:].replace("<|", "< |")):
            return []
        tokens = self._tokenizer.encode(f" {text}", add_special_tokens=False)
        return [self._hint, *tokens[1 - self._config.max_target_positions // 2 :]]

    def task_tokens(self, task: str, language: str, is_timed: bool) -> list[int]:
        named = [self.languages[language], self._tasks[task]] if self.is_multilingual else []
        return [self.start, *named, *([] if is_timed else [self._untimed])]

    def probe_params(self, params: SamplingParams) -> SamplingParams:
        """The parameters that, after `start` alone, draw the language and score `no_speech`."""
        allowed = tuple(self.languages.values())
        return replace(
            params, max_tokens=1, temperature=0, allowed_token_ids=allowed, logprobs=MAX_LOGPROBS
        )

    def text_params(self, params: SamplingParams, prompt: int, is_timed: bool) -> SamplingParams:
        """The parameters for a window's text, after `prompt` tokens of the decoder."""
        config = self._config
        params = replace(params, max_tokens=config.max_target_positions - prompt)
        if not is_timed:
            bans = tuple(Ban((token,), 0, 1) for token in config.begin_suppress_tokens)
            biases = dict.fromkeys(config.suppress_tokens, -100.0)
            return replace(params, bans=bans, logit_bias=biases)
        rules = {
            "end_of_text": self.end,
            "first_timestamp": self._untimed + 1,
            "latest_start": self._untimed + 1 + config.max_initial_timestamp_index,
            "suppressed": config.suppress_tokens,
        }
        processor = Processor("whisper_timestamps", msgspec.json.encode(rules).decode())
        return replace(params, processors=(processor,), logprobs=0)

    def stretches(self, tokens: list[int]) -> list[Stretch]:
        """Divides an answer at its timestamps, which open and close a stretch by turns."""
        found: list[Stretch] = []
        for token in tokens:
            time = (token - self._untimed - 1) * SAMPLES_A_ROW
            if token < self.end:
                found[-1].tokens.append(token)
            elif time >= 0 and found and found[-1].end is None:
                found[-1] = found[-1]._replace(end=time)
            elif time >= 0:
                found.append(Stretch(time, None, []))
        return found


def _languages() -> ModuleType:
    """Whisper's tables of languages, imported only after the gateway has shut torch out."""
    from transformers.models.whisper import tokenization_whisper

    return tokenization_whisper
