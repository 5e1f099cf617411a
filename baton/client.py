"""A client of any OpenAI-style server, for `baton bench`, `baton chat` and `baton status`."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec
from msgspec import Struct

from baton.proto.errors import SetupError
from baton.proto.secret import trim_key
from baton.services.common.admin_key import find_admin_key

Message = dict[str, Any]
Answer = TypeVar("Answer")

_ERROR_BYTES = 4096
_CLOSING_SECONDS = 0.005
_RESUME_SECONDS, _RESUME_PAUSE_SECONDS = 60, 0.25
_BUSY_SECONDS, _BUSY_PAUSE_SECONDS = 600, 1  # the pause is what a gateway's `Retry-After` asks
_BROKEN_FINISHES = ("abort", "error")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ServerError(SetupError):
    """A request has failed."""


class _PassingError(ServerError):
    """A failure that another gateway, or the same one later, may not have."""


class _BusyError(_PassingError):
    """The server is overloaded. It keeps a broken stream for as long as the client asks again."""


_ERROR_OF_STATUS = {429: _BusyError, 502: _PassingError, 503: _PassingError, 504: _PassingError}


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def content(self) -> str:
        return (self.delta.content if self.delta else self.text) or ""

    @property
    def reasoning(self) -> str:
        return (self.delta.reasoning or self.delta.reasoning_content or "") if self.delta else ""

    @property
    def has_output(self) -> bool:
        return bool(self.content or self.reasoning or (self.delta and self.delta.tool_calls))


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class Chunk(Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    event_id: str | None = None  # from the line before the event's data


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


_decode_chunk = msgspec.json.Decoder(Chunk).decode


def printable(text: str) -> str:
    """`text` without the characters that a terminal would obey."""
    return _CONTROLS.sub("", text)


class Client:
    """An HTTP client and async context manager. Any failed request raises `ServerError`."""

    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self.url, key = _root(url), trim_key(key or "")
        if key and not (key.isascii() and key.isprintable()):
            raise SetupError("the key holds a line break or another character that HTTP forbids")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._timeout = timeout

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            headers=self._headers,
            # Uvicorn closes a connection after 5 idle seconds, and a request on it would fail.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=self._timeout),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, path: str, kind: type[Answer]) -> Answer:
        async with self._request("GET", path) as response:
            return msgspec.json.decode(await response.read(), type=kind)

    async def usage_of(self, path: str, body: dict[str, Any]) -> Usage:
        """Reads an answer that is no stream, and returns only what it says of its tokens."""
        async with self._request("POST", path, body) as response:
            return _decode_chunk(await response.read()).usage or Usage()

    async def first_model(self) -> str:
        if not (models := (await self.get("/v1/models", _Models)).data):
            raise ServerError(f"{self.url} lists no model; name one with --model")
        return models[0].id

    async def stream(
        self, path: str, body: dict[str, Any], *, resumes: bool = False
    ) -> AsyncIterator[Chunk]:
        """Yields each event as it arrives. With `resumes`, a broken stream is continued.

        A stream that ends without a finish reason has failed.
        """
        finished, deadline, last_event = False, None, 0.0
        headers = {"Last-Event-ID": "0"} if resumes else {}
        while True:
            try:
                async for chunk in self._chunks(path, body, headers):
                    if chunk.event_id and resumes:
                        headers["Last-Event-ID"] = chunk.event_id
                        last_event = time.monotonic()
                        deadline = last_event + _RESUME_SECONDS
                    finished = finished or any(each.finish_reason for each in chunk.choices or ())
                    yield chunk
                break
            except _BusyError:
                if deadline is None or time.monotonic() > last_event + _BUSY_SECONDS:
                    raise
                deadline = time.monotonic() + _RESUME_SECONDS
                await asyncio.sleep(_BUSY_PAUSE_SECONDS)
            except _PassingError:
                if deadline is None or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(_RESUME_PAUSE_SECONDS)
        if not finished:
            raise ServerError("the answer ended without a streamed finish reason")

    async def _chunks(
        self, path: str, body: dict[str, Any], headers: dict[str, str]
    ) -> AsyncIterator[Chunk]:
        event_id = None
        async with self._request("POST", path, body | {"stream": True}, headers) as response:
            async for line in response.content:
                if line.startswith(b"id:"):
                    event_id = line[3:].strip().decode("ascii")
                if not line.startswith(b"data:") or not (data := line[5:].strip()):
                    continue
                if data == b"[DONE]":
                    await _let_close(response)
                    break
                chunk = _decode_chunk(data)
                chunk.event_id, event_id = event_id, None
                if chunk.error:
                    kind = _PassingError if b'"code":"shutting_down"' in data else ServerError
                    raise kind(f"the stream broke off: {_explanation(data)}")
                for choice in chunk.choices or ():
                    if (reason := choice.finish_reason) in _BROKEN_FINISHES:
                        raise ServerError(f'the answer ended with the finish reason "{reason}"')
                yield chunk

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.url + path
        try:
            async with self._session.request(
                method, url, json=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    why = _explanation(await response.content.read(_ERROR_BYTES))
                    kind = _ERROR_OF_STATUS.get(response.status, ServerError)
                    raise kind(f"{url} answered {response.status}: {why}")
                yield response
        except TimeoutError as error:
            raise ServerError(f"{url} did not finish within {self._timeout:g} s") from error
        except aiohttp.ClientError as error:
            raise _PassingError(printable(f"the connection to {url} failed: {error}")) from error
        except (ValueError, aiohttp.http.HttpProcessingError) as error:
            raise ServerError(printable(f"cannot read the answer of {url}: {error}")) from error


def admin_client(url: str, key: str | None, timeout: float) -> Client:
    """A client for the admin routes. Without `key`, it takes the one that `baton up` made."""
    if not key:
        url, key = find_admin_key(_root(url))
    return Client(url, key, timeout)


async def _let_close(response: aiohttp.ClientResponse) -> None:
    """Waits briefly for the response to end, since only then can its connection be reused."""
    with contextlib.suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(_CLOSING_SECONDS):
            await response.content.wait_eof()


def _root(url: str) -> str:
    """The server's base URL, from its address, its /v1, or a whole route."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.username:
        raise SetupError("URL must be like http://127.0.0.1:8000, with no user name or password")
    path = re.sub(r"(/v1(/(chat/)?completions)?)?/*$", "", parts.path, count=1)
    return f"{parts.scheme}://{parts.netloc}{path}"


def _explanation(body: bytes) -> str:
    try:
        text = str(msgspec.json.decode(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return printable(" ".join(text.split())[:300])
