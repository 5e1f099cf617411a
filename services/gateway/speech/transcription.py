"""Transcribes one recording, with a request to the workers for each window of it."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from math import exp
from typing import NamedTuple, Self

import numpy as np

from baton.models.families.encoder_decoder import SAMPLE_RATE
from baton.models.towers.processor import as_wire
from baton.proto.control import Output
from baton.proto.media import PromptMedia, TowerInputs
from baton.proto.sampling import Logprob, SamplingParams
from baton.services.gateway.backend import Backend
from baton.services.gateway.prompt.encoder_input import encoder_input
from baton.services.gateway.prompt.media.audio import Recording, Samples
from baton.services.gateway.speech.whisper import Stretch, Whisper
from baton.services.router import Admission, ModelLimits, Trace, Unfinished

# A window with no louder sample, about -72 dBFS, is not sent. Whisper would make words up for it.
_SILENCE = 8
# A window is heard again from where its text broke off, if this much lies before and after that.
_LEAST_SAMPLES = SAMPLE_RATE


class Segment(NamedTuple):
    """Some text, with its times and the figures of its window. Times are in seconds."""

    start: float
    end: float
    tokens: list[int]
    window_start: float
    avg_logprob: float
    no_speech_prob: float  # 0 if it was not among the likeliest tokens


@dataclass
class Transcription:
    """A `Backend` for one request, and also its only `OutputStream`, which has the text's tokens.

    The request's prompt is the hint that each window gets, and then `Whisper.start`.
    """

    backend: Backend
    whisper: Whisper
    recording: Recording
    task: str
    language: str  # "" until it has been detected
    wants_times: bool
    wants_no_speech: bool

    segments: list[Segment] = field(default_factory=list)  # if they have times
    cached_tokens: int = 0
    prompt_logprobs: list[Logprob] | None = None
    trace: Trace = field(default_factory=Trace)

    def limits(self) -> ModelLimits:
        return self.backend.limits()

    def generate(
        self,
        prompt: list[int],
        params: SamplingParams,
        n: int,
        admission: Admission,
        media: PromptMedia | None = None,
        only: Unfinished | None = None,
    ) -> Self:
        self._hint, self._params, self._admission = prompt[:-1], params, admission
        self._text, self._position = self._windows(), 0
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._text.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Output]:
        tokens = await anext(self._text)
        finish = tokens[-1] == self.whisper.end
        output = Output(0, 0, self._position, tokens, "stop" if finish else None)
        self._position += len(tokens)
        return [output]

    def stop(self, choice: int) -> None:
        pass

    async def _windows(self) -> AsyncGenerator[list[int], None]:
        """Yields the text's tokens once they are certain, and at last `Whisper.end`."""
        seek, size = 0, self.whisper.window
        # One more sample shows whether another window follows.
        while len(samples := await asyncio.to_thread(self.recording.read, seek, size + 1)):
            window, is_last = samples[:size], len(samples) <= size
            if window.min() >= -_SILENCE and window.max() <= _SILENCE:
                seek += len(window)
            elif is_last and not (seek or self.wants_times):
                async with aclosing(self._untimed(window)) as text:
                    async for tokens in text:
                        yield tokens
                break
            else:
                known = len(self.segments)
                seek += await self._timed(window, seek, is_last)
                if tokens := [token for each in self.segments[known:] for token in each.tokens]:
                    yield tokens
        yield [self.whisper.end]

    async def _untimed(self, window: Samples) -> AsyncGenerator[list[int], None]:
        media = self._media(window)
        await self._probe(media)
        async with aclosing(self._decode(media, is_timed=False)) as outputs:
            async for output in outputs:
                if tokens := [token for token in output.tokens if token < self.whisper.end]:
                    yield tokens

    async def _timed(self, window: Samples, seek: int, is_last: bool) -> int:
        """Adds the window's segments. Returns how many of its samples they cover."""
        media = self._media(window)
        no_speech = await self._probe(media)
        outputs = [output async for output in self._decode(media, is_timed=True)]
        tokens = [token for output in outputs for token in output.tokens]
        mean = np.mean([each.value for output in outputs for each in output.logprobs or ()])
        stretches, has_ended = self.whisper.stretches(tokens), outputs[-1].finish == "stop"
        if not has_ended and (end := stretches[-1].end) is not None:  # more was to come
            stretches.append(Stretch(end, None, []))
        stretches, covered = _certain(stretches, len(window), is_last and has_ended)
        for start, end, text in stretches:
            times = (min(at, len(window)) + seek for at in (start, end or len(window), 0))
            first, last, origin = (at / SAMPLE_RATE for at in times)
            if text:
                self.segments.append(Segment(first, last, text, origin, float(mean), no_speech))
        return covered

    def _media(self, window: Samples) -> PromptMedia:
        inputs = TowerInputs(as_wire({"samples": window}))
        return encoder_input("audio", inputs, self.whisper.num_rows, self._params.cache_salt)

    async def _probe(self, media: PromptMedia) -> float:
        """Detects the language, unless it is known. Returns the probability of no speech."""
        if self.language and not self.wants_no_speech:
            return 0
        whisper = self.whisper
        params = whisper.probe_params(self._params)
        (output,) = [each async for each in self._ask(media, [whisper.start], params)]
        codes = {token: code for code, token in whisper.languages.items()}
        self.language = self.language or codes[output.tokens[0]]
        assert output.logprobs is not None
        likeliest = dict(
            zip(output.logprobs[0].top_ids, output.logprobs[0].top_values, strict=True)
        )
        return exp(likeliest.get(whisper.no_speech, -np.inf))

    def _decode(self, media: PromptMedia, is_timed: bool) -> AsyncGenerator[Output, None]:
        prompt = self._hint + self.whisper.task_tokens(self.task, self.language, is_timed)
        params = self.whisper.text_params(self._params, len(prompt), is_timed)
        return self._ask(media, prompt, params)

    async def _ask(
        self, media: PromptMedia, prompt: list[int], params: SamplingParams
    ) -> AsyncGenerator[Output, None]:
        tokens = [self.whisper.start] * media.items[0].num_rows + prompt
        generation = self.backend.generate(tokens, params, 1, self._admission, media)
        try:
            async with generation:
                async for outputs in generation:
                    for output in outputs:
                        yield output
        finally:
            self.trace.add(generation.trace)


def _certain(stretches: list[Stretch], length: int, is_whole: bool) -> tuple[list[Stretch], int]:
    """The stretches to keep, and the samples that they cover of a window of that `length`.

    Text that breaks off is heard again in the next window, unless the recording ends with it.
    """
    *closed, last = stretches
    if closed and last.end is None and not (is_whole and last.tokens):
        covered = closed[-1].end or 0
        if covered >= _LEAST_SAMPLES and (not is_whole or covered <= length - _LEAST_SAMPLES):
            return closed, min(covered, length)
    return stretches, length
