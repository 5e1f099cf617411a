"""/v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import IO, Annotated

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta
from starlette.types import Receive, Scope, Send

from baton.services.gateway.api.openai.audio.output import (
    TRANSCRIPT_EVENTS,
    ResponseFormat,
    Transcript,
    TranscriptFormatter,
)
from baton.services.gateway.api.schema_page import form_docs
from baton.services.gateway.api.streaming import GenerationResponse
from baton.services.gateway.api.unsupported import refuse_unhandled, refuse_unsupported
from baton.services.gateway.errors import ApiError, bad_field
from baton.services.gateway.http.bodies import convert
from baton.services.gateway.http.uploads import read_upload
from baton.services.gateway.pipeline import Pipeline
from baton.services.gateway.prompt.encoder_input import EncoderSound
from baton.services.gateway.prompt.media.audio import Recording
from baton.services.gateway.request import Json, Mass, Sampling, ServingOptions, TextRequest
from baton.services.gateway.speech.transcription import Transcription
from baton.services.gateway.speech.whisper import Whisper

MAX_SPOOLED_BYTES = 4 * 2**30  # of all uploads together, which lie in temporary files
_TASKS = {"transcriptions": "transcribe", "translations": "translate"}
_TEXT_FIELDS = ("model", "language", "prompt", "response_format", "cache_salt")
_UNSUPPORTED = {
    "timestamp_granularities": ("segment",),
    "include": (),
    "known_speaker_names": (),
    "to_language": ("en",),
}


class AudioForm(ServingOptions, kw_only=True):
    model: str = ""
    language: str = ""  # detected if it is not given
    prompt: str = ""  # shows the spelling and the style
    response_format: ResponseFormat = "json"
    stream: bool = False
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0
    top_p: Mass = 1
    seed: int | None = None


class _Spool:
    """Keeps uploads in temporary files, and counts their bytes."""

    def __init__(self) -> None:
        self._sizes: dict[IO[bytes], int] = {}

    @contextlib.contextmanager
    def file(self) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as file:
            self._sizes[file] = 0
            try:
                yield file
            finally:
                del self._sizes[file]

    async def write(self, file: IO[bytes], piece: bytes) -> None:
        self._sizes[file] += len(piece)
        if sum(self._sizes.values()) > MAX_SPOOLED_BYTES:
            raise ApiError(429, "The gateway is holding too many recordings. Try again.")
        await asyncio.to_thread(file.write, piece)


class _ClosingResponse(Response):
    """Sends a response, and then closes what that has read from."""

    def __init__(self, response: Response, resources: contextlib.ExitStack) -> None:
        super().__init__()
        self._response, self._resources = response, resources

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._resources:
            await self._response(scope, receive, send)


def audio_routes(pipeline: Pipeline) -> APIRouter:
    routes, spool = APIRouter(tags=["OpenAI"]), _Spool()
    whisper = None
    if isinstance(pipeline.encoder, EncoderSound):
        whisper = Whisper(pipeline.encoder.folder, pipeline.tokenizer)

    def add(name: str, task: str) -> None:
        docs = form_docs(AudioForm, answer=Transcript, events=TRANSCRIPT_EVENTS)

        @routes.post(f"/v1/audio/{name}", name=name, **docs)
        async def transcribe(request: Request) -> Response:
            if whisper is None:
                raise ApiError(400, f"{pipeline.model} is not a speech recognition model.")
            with contextlib.ExitStack() as resources:
                file = resources.enter_context(spool.file())
                _, fields = await read_upload(request, partial(spool.write, file))
                file.seek(0)
                response = await _answer(pipeline, whisper, task, _parse(fields), file)
                return _ClosingResponse(response, resources.pop_all())

    for name, task in _TASKS.items():
        add(name, task)
    return routes


def _parse(texts: dict[str, str]) -> AudioForm:
    fields: Json = {name.removesuffix("[]"): text for name, text in texts.items() if text}
    for name in fields.keys() - _TEXT_FIELDS:
        with contextlib.suppress(msgspec.DecodeError):
            fields[name] = msgspec.json.decode(fields[name].lower())
    refuse_unsupported(fields, _UNSUPPORTED)
    refuse_unhandled(fields, (AudioForm,))
    form = convert(fields, AudioForm)
    if form.stream and form.response_format not in ("json", "text"):
        raise bad_field("stream", "goes only with a `response_format` of json or text")
    return form


async def _answer(
    pipeline: Pipeline, whisper: Whisper, task: str, form: AudioForm, file: IO[bytes]
) -> Response:
    if task == "translate" and not whisper.is_multilingual:
        raise ApiError(400, f"{pipeline.model} knows only English, so it cannot translate.")
    language = form.language or ("" if whisper.is_multilingual else "en")
    transcription = Transcription(
        pipeline.backend,
        whisper,
        Recording(file, "file"),
        task,
        language and whisper.language_code(language),
        wants_times=form.response_format not in ("json", "text"),
        wants_no_speech=form.response_format == "verbose_json",
    )
    request = TextRequest(
        model=form.model,
        prompts=[[*whisper.hint_tokens(form.prompt), whisper.start]],
        sampling=Sampling(temperature=form.temperature, top_p=form.top_p, seed=form.seed),
        serving=ServingOptions(priority=form.priority, cache_salt=form.cache_salt),
    )
    run = await replace(pipeline, backend=transcription, encoder=None).prepare(request)
    shape = form.response_format, form.temperature
    formatter = TranscriptFormatter(transcription, pipeline.tokenizer, *shape)
    return GenerationResponse(run, formatter, stream=form.stream)
