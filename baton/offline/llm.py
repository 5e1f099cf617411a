"""`baton.LLM`: generation, embeddings and scores from Python, with no server."""

import asyncio
import base64
import dataclasses
import io
import threading
import weakref
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import msgspec
from PIL import ImageOps

from baton.engine.config import EngineConfig
from baton.offline.local import LocalPipeline
from baton.offline.weights import LocalWeights
from baton.proto.errors import SetupError
from baton.services.gateway.api.openai.routes import CHAT, COMPLETIONS, FIELDS
from baton.services.gateway.api.pooling import protocols as pooling
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.lazy_json import materialized
from baton.services.gateway.request import Json
from baton.services.router import ServingError
from baton.settings import OfflineSettings

_INPUTS_A_REQUEST = 16  # few, since a request's vectors for each token are limited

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
        self._settings = config, offline.hf_overrides
        self._own_weights: LocalWeights | None = None
        self._stop_children = weakref.finalize(self, self._local.pipeline.grammars.close)

    def generate(
        self, prompts: str | Sequence[Any], *, progress: bool = True, **fields: Any
    ) -> list[Result]:
        """Continues a string, a list of token ids, or a list of either, as /v1/completions does."""
        one = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], int))
        bodies = [{"prompt": each} for each in ([prompts] if one else prompts)]
        answers = self._batch(COMPLETIONS, bodies, fields, progress)
        return [_result(answer, answer["choices"][0]["text"]) for answer in answers]

    def chat(
        self, messages: Sequence[Any], *, progress: bool = True, **fields: Any
    ) -> list[Result]:
        """Answers a list of messages, or a list of such lists, as /v1/chat/completions does."""
        one = len(messages) > 0 and not isinstance(messages[0], list | tuple)
        chats = [messages] if one else messages
        bodies = [{"messages": list(map(_with_urls, chat))} for chat in chats]
        answers = self._batch(CHAT, bodies, fields, progress)
        return [_result(each, each["choices"][0]["message"]["content"] or "") for each in answers]

    def embed(
        self, inputs: str | Sequence[Any], *, progress: bool = True, **fields: Any
    ) -> list[list[float]]:
        """The vector of a string, token ids or a chat, or of each in a list, as /v1/embeddings."""
        items = self._items(pooling.EMBEDDINGS, _input_bodies(inputs), fields, progress)
        return [item["embedding"] for item in items]

    def classify(
        self, inputs: str | Sequence[Any], *, progress: bool = True, **fields: Any
    ) -> list[Json]:
        """Each input's `label` and `probs`, as /classify gives them."""
        return self._items(pooling.CLASSIFY, _input_bodies(inputs), fields, progress)

    def encode(
        self, inputs: str | Sequence[Any], *, progress: bool = True, **fields: Any
    ) -> list[Any]:
        """Each input's vector, or its tokens' vectors, as /pooling gives them."""
        items = self._items(pooling.POOLING, _input_bodies(inputs), fields, progress)
        return [item["data"] for item in items]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        progress: bool = True,
        **fields: Any,
    ) -> list[float]:
        """Each document's score for the one query, or for its own, as /score gives it."""
        firsts, seconds = ([t] if isinstance(t, str) else list(t) for t in (queries, documents))
        if len(firsts) not in (1, len(seconds)):
            raise ValueError("give one query, or one for each document")
        firsts *= len(seconds) // max(len(firsts), 1)
        runs = zip(_runs(firsts), _runs(seconds), strict=True)
        bodies = [{"text_1": first, "text_2": second} for first, second in runs]
        return [item["score"] for item in self._items(pooling.SCORE, bodies, fields, progress)]

    def rerank(self, query: str, documents: Sequence[Any], **fields: Any) -> list[Json]:
        """The `results` of /rerank."""
        body = {"query": query, "documents": documents}
        return list(self._batch(pooling.RERANK, [body], fields, False)[0]["results"])

    def update_weights_from_disk(self, model_path: str) -> str:
        """Takes a checkpoint's weights in place, and returns the new `system_fingerprint`."""
        if not str(model_path):
            raise ValueError("model_path is empty")
        return self._train(self._weights.update(str(model_path)))

    def init_weight_transfer_engine(self, request: Mapping[str, Any]) -> None:
        """Takes that route's body. Only broadcasts from another process need it."""
        self._train(self._weights.join(request))

    def start_weight_update(self) -> None:
        self._train(self._weights.begin())

    def update_weights(self, request: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Takes named tensors, which it copies to host memory, or that route's body."""
        self._train(self._weights.add(request))

    def finish_weight_update(self) -> str:
        """Checks and writes the tensors, and returns the new `system_fingerprint`."""
        return self._train(self._weights.update(""))

    def sleep(self, level: int = 1) -> None:
        """Frees the weights and the KV pool, as /sleep does. It needs `enable_sleep_mode`."""
        self._train(self._weights.sleep(level))

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        self._train(self._weights.wake(tags))

    def close(self) -> None:
        """Frees the model. The object cannot be used afterwards."""
        self._local = self._own_weights = None
        self._stop_children()
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _weights(self) -> LocalWeights:
        if self._local is None:
            raise ValueError("this LLM is closed")
        self._own_weights = self._own_weights or LocalWeights(self._local.backend, *self._settings)
        return self._own_weights

    def _train(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        try:
            return self._call(work)
        except (SetupError, ApiError, msgspec.ValidationError) as error:
            raise ValueError(str(error)) from None

    def _items(self, url: str, bodies: list[Json], fields: Json, progress: bool) -> list[Json]:
        items = (
            item for each in self._batch(url, bodies, fields, progress) for item in each["data"]
        )
        return [item | {"index": index} for index, item in enumerate(items)]

    def _batch(self, url: str, bodies: list[Json], fields: Json, progress: bool) -> list[Json]:
        """The answers to requests that each have one of `bodies`, and all the `fields`."""
        if self._local is None:
            raise ValueError("this LLM is closed")
        known = {field for struct in FIELDS[url] for field in struct.__struct_fields__}
        if unknown := fields.keys() - known.difference(["stream"], *bodies):
            raise TypeError(f"there is no field {min(unknown)!r}")
        # A round trip through JSON turns token ids that are keys into strings, and tuples into
        # lists.
        shared = msgspec.json.decode(msgspec.json.encode(fields))
        return self._call(_answer_all(self._local, url, [shared | b for b in bodies], progress))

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


def _result(answer: Json, text: str) -> Result:
    return Result(text, answer["choices"], answer["usage"], answer["system_fingerprint"])


def _input_bodies(inputs: str | Sequence[Any]) -> list[Json]:
    one = isinstance(inputs, str) or (len(inputs) > 0 and isinstance(inputs[0], int | dict))
    each: list[Any] = [inputs] if one else list(inputs)
    if each and len(each[0]) and isinstance(each[0][0], dict):
        return [{"messages": chat} for chat in each]
    return [{"input": run} for run in _runs(each)]


def _runs(items: list[Any]) -> list[list[Any]]:
    return [items[at : at + _INPUTS_A_REQUEST] for at in range(0, len(items), _INPUTS_A_REQUEST)]


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


async def _answer_all(
    local: LocalPipeline, url: str, bodies: list[Json], progress: bool
) -> list[Json]:
    prepared, results = [], {}
    for index, body in enumerate(bodies):  # all are checked before any is computed
        with _as_value_error(index):
            prepared.append(await local.prepare(url, body))

    async def answer(index: int) -> None:
        run, formatter = prepared[index]
        with _as_value_error(index):
            results[index] = materialized(formatter.response(await run.choices()))

    await local.each(range(len(bodies)), answer, len(bodies) if progress else None)
    return [results[index] for index in range(len(bodies))]


@contextmanager
def _as_value_error(index: int) -> Iterator[None]:
    try:
        yield
    except (ApiError, ServingError) as error:
        raise ValueError(f"request {index}: {error}") from None
