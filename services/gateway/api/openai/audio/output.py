"""The responses and stream events of a transcription, in each `response_format`."""

import html
import math
import zlib
from typing import Literal

from msgspec import Struct

from baton.services.gateway.api.formatter import PlainText
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.errors import ErrorResponse, error_body
from baton.services.gateway.http.responses import sse_event
from baton.services.gateway.prompt.tokenizer import Tokenizer
from baton.services.gateway.request import Delta
from baton.services.gateway.speech.transcription import Segment, Transcription

ResponseFormat = Literal["json", "text", "verbose_json", "srt", "vtt"]
_SEEKS_A_SECOND = 100  # `seek` counts the frames of a spectrogram


class DurationUsage(Struct, kw_only=True):
    type: Literal["duration"] = "duration"
    seconds: int


class Transcript(Struct):
    text: str
    usage: DurationUsage


class TranscriptSegment(Struct, kw_only=True):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class VerboseTranscript(Transcript, kw_only=True):
    task: str
    language: str  # empty if it was not given and the recording is silent
    duration: float
    segments: list[TranscriptSegment]


class TextDelta(Struct, tag="transcript.text.delta"):
    delta: str


class TextDone(Struct, tag="transcript.text.done"):
    text: str


TRANSCRIPT_EVENTS = (TextDelta, TextDone, ErrorResponse)


class TranscriptFormatter:
    def __init__(
        self, heard: Transcription, tokenizer: Tokenizer, form: ResponseFormat, temperature: float
    ) -> None:
        self._heard, self._tokenizer = heard, tokenizer
        self._form, self._temperature = form, temperature
        self._sent: list[str] = []

    def response(self, choices: list[Delta]) -> object:
        heard, text = self._heard, choices[0].text.strip()
        usage = DurationUsage(seconds=math.ceil(heard.recording.seconds))
        match self._form:
            case "json":
                return Transcript(text, usage)
            case "text":
                return PlainText(f"{text}\n")
            case "srt":
                cues = enumerate(self._cues(","), 1)
                return PlainText("".join(f"{at}\n{when}\n{said}\n\n" for at, (when, said) in cues))
            case "vtt":
                blocks = (f"{when}\n{html.escape(said, False)}" for when, said in self._cues("."))
                return PlainText("".join(f"{block}\n\n" for block in ("WEBVTT", *blocks)))
        return VerboseTranscript(
            text,
            usage,
            task=heard.task,
            language=heard.whisper.language_name(heard.language),
            duration=heard.recording.seconds,
            segments=[self._segment(*each) for each in enumerate(heard.segments)],
        )

    def chunk(self, delta: Delta) -> bytes:
        if not (text := delta.text if self._sent else delta.text.lstrip()):
            return b""
        self._sent.append(text)
        return sse_event(TextDelta(text))

    def end(self) -> bytes:
        return sse_event(TextDone("".join(self._sent)))

    def error_event(self, error: ApiError) -> bytes:
        return sse_event(error_body(error))

    def _segment(self, index: int, segment: Segment) -> TranscriptSegment:
        text = self._tokenizer.decode(segment.tokens)
        return TranscriptSegment(
            id=index,
            seek=round(segment.window_start * _SEEKS_A_SECOND),
            start=segment.start,
            end=segment.end,
            text=text,
            tokens=segment.tokens,
            temperature=self._temperature,
            avg_logprob=segment.avg_logprob,
            compression_ratio=len(text.encode()) / len(zlib.compress(text.encode())),
            no_speech_prob=segment.no_speech_prob,
        )

    def _cues(self, separator: str) -> list[tuple[str, str]]:
        """Each subtitle's times and text. The text has one line, since an empty one ends a cue."""
        return [
            (f"{_clock(each.start, separator)} --> {_clock(each.end, separator)}", " ".join(words))
            for each in self._heard.segments
            if (words := self._tokenizer.decode(each.tokens).split())
        ]


def _clock(seconds: float, separator: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{separator}{milliseconds:03}"
