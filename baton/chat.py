"""`baton chat`: a conversation in the terminal."""

import asyncio
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from baton.client import Client, Message, ServerError, printable
from baton.settings import ChatSettings, ClientSettings


def run_chat(url: str, server: ClientSettings, settings: ChatSettings) -> None:
    client = Client(url, server.api_key, server.timeout)
    model = server.model or asyncio.run(_first_model(client))
    options = {"temperature": settings.temperature, "max_tokens": settings.max_tokens}
    body = {name: value for name, value in options.items() if value is not None}
    system = settings.system_prompt
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    history = opening
    for line in _lines(model):
        if line == "/new":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        pieces: list[str] = []
        try:
            with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C stops the answer, not the chat
                asyncio.run(_answer(client, body | {"model": model, "messages": asked}, pieces))
        except ServerError as error:
            if not sys.stdin.isatty():
                raise
            print(f"error: {error}", file=sys.stderr)
        else:
            history = [*asked, {"role": "assistant", "content": "".join(pieces)}]
        print(flush=True)


def _lines(model: str) -> Iterator[str]:
    prompt = ""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives input() editing and history)
        print(f"{printable(model)}: Ctrl-C stops an answer, /new starts over, Ctrl-D leaves.")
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
        async for chunk in client.stream("/v1/chat/completions", body):
            for choice in chunk.choices or ():
                pieces.append(choice.content)
                print(printable(choice.reasoning), end="", file=sys.stderr, flush=True)
                print(printable(choice.content), end="", flush=True)
