"""Turns the media sources in a prompt into processed items, off the event loop."""

import asyncio
import contextlib
import hashlib
import io
import logging
import pkgutil
import re
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import structs

from baton.models.loading.config_files import json_object, read_config
from baton.proto.errors import SetupError
from baton.proto.hashing import tagged_digest
from baton.services.common.settings import GatewaySettings
from baton.services.gateway.errors import ApiError, bad_field
from baton.services.gateway.media_sources import (
    LoadedItem,
    MediaSource,
    Spelling,
    has_source,
    split_sources,
)
from baton.services.gateway.offload import offload
from baton.services.gateway.prompt.media.audio import Recording
from baton.services.gateway.prompt.media.fetch import Fetcher, decode_base64
from baton.services.gateway.request import Chat, MediaText, PromptSource

if TYPE_CHECKING:
    from baton.models.towers.processor import Processed, Processor

MAX_ITEMS = 999  # of each kind in a prompt, as in vLLM, unless --limit-mm-per-prompt says otherwise
MAX_WORK_SECONDS = 300.0  # for fetching and decoding all of a prompt's files, added up
_DECODING_THREADS = 2  # the largest picture takes each about 3 GB
# Files that are being fetched or wait to be decoded: all requests' remote ones, and one's own.
_DOWNLOADS_AT_ONCE, _FILES_OF_A_REQUEST = 32, 4
_CACHE_BYTES = 512 * 2**20  # of processed items, since each turn of a chat brings all its pictures
_FRAMES = re.compile(r"data:video/(?:jpeg|png|webp);base64,", re.IGNORECASE)  # vLLM's form
_MARKDOWN_IMAGE = re.compile(r"!\[\]\(([^()]*)\)")  # TGI's form

_log = logging.getLogger(__name__)


class MediaLoader:
    """Fetches and processes a prompt's media. If the model reads none, it only refuses them."""

    def __init__(self, folder: Path, tokenizer: Any, settings: GatewaySettings) -> None:
        self._limits, self._fetcher = _read_limits(settings.limit_mm_per_prompt), Fetcher(settings)
        options = json_object("--mm-processor-kwargs", settings.mm_processor_kwargs)
        self._processor: Processor | None = None
        self._refusal = "this model takes only text"
        if settings.language_model_only:
            self._refusal = "the server takes only text, since it has --language-model-only"
        else:
            try:
                self._processor = _load_processor(folder, tokenizer, options)
            except (
                Exception
            ) as error:  # such as a checkpoint that was saved with only its text part
                if options:
                    raise SetupError(f"cannot apply --mm-processor-kwargs: {error}") from error
                _log.warning("serving only text, as the image processor does not load: %s", error)
        self._kinds = self._processor.spec.modalities if self._processor else ()
        if "image" in self._kinds:  # a video is read as a row of pictures
            self._kinds += ("video",)
        if self._kinds:
            self._refusal = f"this model takes only text and {' and '.join(self._kinds)}"
        self._threads = ThreadPoolExecutor(_DECODING_THREADS, "media")
        self._downloads = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)
        self._cache = _Cache()

    @property
    def modalities(self) -> tuple[str, ...]:
        """What a request may hold."""
        return tuple(kind for kind in self._kinds if self._limits.get(kind, MAX_ITEMS))

    async def load(self, source: Chat, salt: str, context: int) -> Chat:
        """The chat with its media loaded. Raises a 400 as soon as that outgrows `context`."""
        if any(has_source(each.get("reasoning_content") or "") for each in source.messages):
            raise bad_field("messages", "reasoning may hold only text")
        texts = {at: each["content"] for at, each in enumerate(source.messages)}
        if not (texts := {at: text for at, text in texts.items() if has_source(text)}):
            return source
        size = sum(map(len, texts.values()))
        split = await offload(lambda: {at: split_sources(t) for at, t in texts.items()}, size)
        sources = [each for _, found in split.values() for each in found]
        loaded = await self._load_all(sources, salt, context)
        messages, left = list(source.messages), iter(loaded)
        for at, (between, found) in split.items():
            fillings = []
            for index, each in enumerate(found):
                if items := next(left):  # parts were joined with newlines, which only texts need
                    between[index] = between[index].removesuffix("\n")
                    between[index + 1] = between[index + 1].removeprefix("\n")
                fillings.append("".join(item.slot for item in items) or each.fallback or "")
            content = between[0] + "".join(map(str.__add__, fillings, between[1:]))
            messages[at] = messages[at] | {"content": content}
        media = {item.slot: item for items in loaded for item in items}
        return structs.replace(source, messages=messages, media=media)

    async def load_markdown(self, field: str, text: str, salt: str, context: int) -> PromptSource:
        """A raw prompt with the pictures that it names as `![](URL)`, if the model sees."""
        if "image" not in self._kinds or "![](" not in text:
            return text
        pieces = await offload(partial(_MARKDOWN_IMAGE.split, text), len(text))
        sources = [MediaSource(field, "image", [url]) for url in pieces[1::2]]
        loaded = await self._load_all(sources, salt, context)
        return MediaText(pieces[::2], [item for (item,) in loaded]) if sources else text

    async def _load_all(
        self, sources: list[MediaSource], salt: str, context: int
    ) -> list[list[LoadedItem]]:
        """Each source's items: none if its fallback stands for it, and one for each frame."""
        counts: Counter[str] = Counter()
        for source in sources:
            counts[kind := source.modality] += 1
            if source.fallback is not None and kind not in self.modalities:
                continue
            if kind not in self._kinds:
                raise bad_field(source.field, f"this is {_named(kind)}, and {self._refusal}")
            if counts[kind] > (most := self._limits.get(kind, MAX_ITEMS)):
                problem = f"at most {most} {kind}(s) may be in one prompt (--limit-mm-per-prompt)"
                raise bad_field(source.field, problem)

        turns, budget, rows = asyncio.Semaphore(_FILES_OF_A_REQUEST), _Budget(), 0

        async def load(source: MediaSource) -> list[LoadedItem]:
            nonlocal rows
            items: list[LoadedItem] = []
            is_read = source.modality in self.modalities
            for read in self._readers(source, salt, budget) if is_read else ():
                async with turns:
                    items += (new := await read(context))
                if (rows := rows + self._positions(new)) >= context:
                    raise _too_long(source.field, context)
            return items

        async def load_or_refuse(source: MediaSource) -> list[LoadedItem]:
            try:
                return await load(source)
            except ValueError as error:
                raise bad_field(source.field, str(error)[:500]) from error

        tasks = [asyncio.create_task(load_or_refuse(source)) for source in sources]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _positions(self, items: list[LoadedItem]) -> int:
        """How much of the context they take, which also bounds the memory of their inputs."""
        assert self._processor is not None
        return sum(item.num_rows + self._processor.extra_positions for item in items)

    def _readers(
        self, source: MediaSource, salt: str, budget: "_Budget"
    ) -> list[Callable[[int], Any]]:
        """A coroutine function for each file of `source`. It takes the most rows worth making."""
        from baton.services.gateway.prompt.media.images import sampled

        async def in_thread(work: Callable[[], list[LoadedItem]]) -> list[LoadedItem]:
            timed = budget.spending()(work)
            return await asyncio.get_running_loop().run_in_executor(self._threads, timed)

        async def read(url: str, decode: Callable[[str], bytes], most: int) -> list[LoadedItem]:
            if not self._fetcher.is_remote(url):  # it does not wait for others' slow servers
                return await in_thread(lambda: self._frames(decode(url), source, salt, most))
            async with self._downloads:
                with budget.spending():
                    data = await self._fetcher.download(url)
                return await in_thread(lambda: self._frames(data, source, salt, most))

        if source.embeddings:
            return [lambda _: in_thread(partial(self._embeddings, source, salt))]
        decode: Callable[[str], bytes]
        urls, decode = source.urls, self._fetcher.read
        if source.modality == "video" and len(urls) == 1 and (form := _FRAMES.match(urls[0])):
            urls, decode = urls[0][form.end() :].split(",", 2**16), decode_base64
        return [partial(read, urls[index], decode) for index in sampled(len(urls))]

    def _frames(self, data: bytes, source: MediaSource, salt: str, most: int) -> list[LoadedItem]:
        assert self._processor is not None
        is_video = source.modality == "video" and len(source.urls) == 1
        # With the salt, no tenant can tell from timing which pictures another has sent.
        scope = tagged_digest(salt=salt, detail=source.detail)
        if cached := self._cache.get(key := (scope, is_video, hashlib.sha256(data).digest())):
            return cached
        items = []
        for processed in self._processed(data, source, is_video):
            items.append(self._item(processed, scope))
            if self._positions(items) >= most:
                raise _too_long(source.field, most)
        self._cache.put(key, items)
        return items

    def _processed(self, data: bytes, source: MediaSource, is_video: bool) -> Iterator["Processed"]:
        from baton.services.gateway.prompt.media.images import read_frames

        assert self._processor is not None
        if source.modality == "audio":
            return self._processor.clips(Recording(io.BytesIO(data), source.field))
        return map(self._processor.image, read_frames(data, source.detail, is_video))

    def _embeddings(self, source: MediaSource, salt: str) -> list[LoadedItem]:
        from baton.services.gateway.prompt.media.arrays import read_embeddings

        assert self._processor is not None
        processed = self._processor.embeddings(*read_embeddings(source.embeddings))
        return [self._item(processed, tagged_digest(salt=salt))]

    def _item(self, processed: "Processed", scope: bytes) -> LoadedItem:
        """Makes a `LoadedItem` of what a processor has returned.

        Its hash covers what the tower gets, so gateways with other settings never share one.
        """
        own = self._processor
        assert own is not None
        digest = hashlib.sha256(scope)
        digest.update(inputs := msgspec.msgpack.encode(processed.inputs))
        marker = own.spec.marker.format(own.placeholder)
        spelling = Spelling(own.placeholder, marker, own.row_token_id)
        facts = processed.num_rows, processed.grid, processed.text
        return LoadedItem(own.spec.modalities[0], digest.digest(), inputs, *facts, spelling)


class _Budget:
    """The time that one prompt's files have taken. Waiting for a turn does not count."""

    def __init__(self) -> None:
        self._seconds = 0.0

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        if self._seconds > MAX_WORK_SECONDS:
            raise ValueError(f"a prompt's files may take {MAX_WORK_SECONDS:g} s in all to read")
        started = time.monotonic()
        yield
        self._seconds += time.monotonic() - started


class _Cache:
    """The latest processed files. Any thread may use it."""

    def __init__(self) -> None:
        self._items: OrderedDict[object, list[LoadedItem]] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, key: object) -> list[LoadedItem] | None:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
            return self._items.get(key)

    def put(self, key: object, items: list[LoadedItem]) -> None:
        with self._lock:
            self._bytes += _size(items) - _size(self._items.get(key, []))
            self._items[key] = items
            while self._bytes > _CACHE_BYTES:
                self._bytes -= _size(self._items.popitem(last=False)[1])


def _size(items: list[LoadedItem]) -> int:
    return sum(len(item.inputs) + len(item.text) for item in items)


def _named(modality: str) -> str:
    return {"image": "a picture", "audio": "sound"}.get(modality, f"a {modality}")


def _too_long(field: str, context: int) -> ApiError:
    message = f"This model's maximum context length is {context} tokens. "
    message += f"However, with `{field}` the media alone take more."
    return ApiError(400, message, param=field, code="context_length_exceeded")


def _load_processor(folder: Path, tokenizer: Any, options: dict[str, Any]) -> "Processor | None":
    from baton.models.towers.registry import TOWERS

    if (config := read_config(folder)).get("model_type") not in TOWERS:
        return None
    from transformers import AutoConfig

    spec = TOWERS[config["model_type"]](AutoConfig.for_model(**config))
    if not spec.processor:
        return None
    processor: Processor = pkgutil.resolve_name(spec.processor)(spec, folder, tokenizer, options)
    if options and "image" in spec.modalities:  # many wrong values fail only on a picture
        from PIL import Image

        processor.image(Image.new("RGB", (448, 448)))
    return processor


def _read_limits(flag: str | None) -> dict[str, int]:
    """Parses --limit-mm-per-prompt. As in vLLM, a limit is a number or an object's `count`."""
    limits = {
        kind: each.get("count", MAX_ITEMS) if isinstance(each, dict) else each
        for kind, each in json_object("--limit-mm-per-prompt", flag).items()
    }
    for kind, count in limits.items():
        if kind not in ("image", "video", "audio") or type(count) is not int or count < 0:
            raise SetupError('--limit-mm-per-prompt takes counts, such as {"image": 4, "video": 0}')
    return limits
