"""`baton chat`: a conversation in the terminal."""

import asyncio
import base64
import contextlib
import mimetypes
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.client import Client, Message, printable
from baton.proto.errors import SetupError
from baton.settings import ChatSettings, ClientSettings


def run_chat(url: str, server: ClientSettings, settings: ChatSettings) -> None:
    client = Client(url, server.api_key, server.timeout)
    model = server.model or asyncio.run(_first_model(client))
    options = {"temperature": settings.temperature, "max_tokens": settings.max_tokens}
    body = {name: value for name, value in options.items() if value is not None}
    system = settings.system_prompt
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    history, pictures = opening, list[dict[str, Any]]()
    for line in _lines(model):
        if line == "/new":
            history, pictures = opening, []
            continue
        pieces: list[str] = []
        try:
            if line.startswith("/image "):
                pictures.append(_picture(line.removeprefix("/image ")))
                continue
            content = [*pictures, {"type": "text", "text": line}] if pictures else line
            asked, pictures = [*history, {"role": "user", "content": content}], []
            with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C stops the answer, not the chat
                asyncio.run(_answer(client, body | {"model": model, "messages": asked}, pieces))
        except SetupError as error:
            if not sys.stdin.isatty():
                raise
            print(f"error: {error}", file=sys.stderr)
        else:
            history = [*asked, {"role": "assistant", "content": "".join(pieces)}]
        print(flush=True)


def _picture(name: str) -> dict[str, Any]:
    """The part of a message for a file or a URL. Terminals quote a file that is dropped on them."""
    url = name.strip().strip("'\"")
    if not url.startswith(("http://", "https://")):
        try:
            data = base64.b64encode(Path(url).expanduser().read_bytes()).decode()
        except OSError as error:
            raise SetupError(f"cannot read {url}: {error.strerror}") from error
        url = f"data:{mimetypes.guess_type(url)[0] or 'image/jpeg'};base64,{data}"
    return {"type": "image_url", "image_url": {"url": url}}


def _lines(model: str) -> Iterator[str]:
    prompt = ""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives input() editing and history)
        print(f"{printable(model)}: Ctrl-C stops an answer, /new starts over, Ctrl-D leaves.")
        print("/image FILE or /image URL adds a picture to your next message.")
        prompt = "> "
    with contextlib.suppress(EOFError):
        while True:
            if line := input(prompt).removeprefix("\ufeff").strip():
                yield line


async def _first_model(client: Client) -> str:
    async with client:
        return await client.first_model()


async def _answer(client: Client, body: dict[str, Any], pieces: list[str]) -> None:
    async with client:
        async for chunk in client.stream("/v1/chat/completions", body, resumes=True):
            for choice in chunk.choices or ():
                pieces.append(choice.content)
                print(printable(choice.reasoning), end="", file=sys.stderr, flush=True)
                print(printable(choice.content), end="", flush=True)
