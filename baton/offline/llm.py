"""`baton.LLM`: generation from Python, with no server."""

import asyncio
import base64
import dataclasses
import io
import threading
import weakref
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import msgspec
from PIL import ImageOps

from baton.engine.config import EngineConfig
from baton.offline.local import LocalPipeline
from baton.services.gateway.api.openai.routes import CHAT, COMPLETIONS, FIELDS
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.lazy_json import materialized
from baton.services.gateway.request import Json
from baton.services.router import ServingError
from baton.settings import OfflineSettings

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Result:
    """The answer to one prompt or chat. All but `text` is as in the HTTP API."""

    text: str  # of the first choice
    choices: list[Json]
    usage: Json
    system_fingerprint: str


class LLM:
    """A model in this process. `settings` are the flags of `baton run-batch`, with underscores."""

    def __init__(self, model: str, **settings: Any) -> None:
        own = {name: settings.pop(name) for name in vars(OfflineSettings()) if name in settings}
        offline, config = OfflineSettings(**own), EngineConfig(**settings)

        async def load() -> LocalPipeline:
            return LocalPipeline(str(model), offline, config)

        # A loop of its own, since the caller may be inside one, as in a notebook.
        self._loop = loop = asyncio.new_event_loop()
        threading.Thread(target=_run, args=[loop], name="baton", daemon=True).start()
        self._stop = weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        self._local: LocalPipeline | None = self._call(load())
        self._stop_children = weakref.finalize(self, self._local.pipeline.grammars.close)

    def generate(
        self, prompts: str | Sequence[Any], *, progress: bool = True, **fields: Any
    ) -> list[Result]:
        """Continues a string, a list of token ids, or a list of either, as /v1/completions does."""
        one = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], int))
        return self._batch(COMPLETIONS, "prompt", [prompts] if one else prompts, fields, progress)

    def chat(
        self, messages: Sequence[Any], *, progress: bool = True, **fields: Any
    ) -> list[Result]:
        """Answers a list of messages, or a list of such lists, as /v1/chat/completions does."""
        one = len(messages) > 0 and not isinstance(messages[0], list | tuple)
        chats = [list(map(_with_urls, chat)) for chat in ([messages] if one else messages)]
        return self._batch(CHAT, "messages", chats, fields, progress)

    def close(self) -> None:
        """Frees the model. The object cannot be used afterwards."""
        self._local = None
        self._stop_children()
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _batch(
        self, url: str, name: str, sources: Sequence[Any], fields: Json, progress: bool
    ) -> list[Result]:
        if self._local is None:
            raise ValueError("this LLM is closed")
        known = {field for struct in FIELDS[url] for field in struct.__struct_fields__}
        if unknown := fields.keys() - (known - {name, "stream"}):
            raise TypeError(f"there is no field {min(unknown)!r}")
        # A round trip through JSON turns token ids that are keys into strings, and tuples into
        # lists.
        shared = msgspec.json.decode(msgspec.json.encode(fields))
        bodies = [shared | {name: source} for source in sources]
        return self._call(_answer_all(self._local, url, bodies, progress))

    def _call(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C


def _with_urls(message: Any) -> Any:
    """`message` with a URL for each of Pillow's images, which come in parts of type `image_pil`."""

    def converted(part: Any) -> Any:
        if not (isinstance(part, dict) and part.get("type") == "image_pil"):
            return part
        picture, file = ImageOps.exif_transpose(part["image_pil"]), io.BytesIO()
        picture.save(file, "TIFF" if picture.mode == "CMYK" else "PNG", compress_level=1)
        url = f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": url}

    if isinstance(message, dict) and isinstance(content := message.get("content"), list):
        return message | {"content": list(map(converted, content))}
    return message


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


async def _answer_all(
    local: LocalPipeline, url: str, bodies: list[Json], progress: bool
) -> list[Result]:
    prepared, results = [], {}
    for index, body in enumerate(bodies):  # all are checked before any is computed
        with _as_value_error(index):
            prepared.append(await local.prepare(url, body))

    async def answer(index: int) -> None:
        run, formatter = prepared[index]
        with _as_value_error(index):
            whole = materialized(formatter.response(await run.choices()))
        first = whole["choices"][0]
        text = first["text"] if url == COMPLETIONS else first["message"]["content"] or ""
        results[index] = Result(text, whole["choices"], whole["usage"], whole["system_fingerprint"])

    await local.each(range(len(bodies)), answer, len(bodies) if progress else None)
    return [results[index] for index in range(len(bodies))]


@contextmanager
def _as_value_error(index: int) -> Iterator[None]:
    try:
        yield
    except (ApiError, ServingError) as error:
        raise ValueError(f"request {index}: {error}") from None
