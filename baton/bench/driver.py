"""Sends conversations at one load level, and records when each piece of an answer arrives."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from baton.bench.loads import Conversation
from baton.bench.settings import Level, LoadSettings
from baton.client import Client, Message, ServerError, Usage

AHEAD_SECONDS = 2.0  # the most time spent making prompts before a run, which bounds their memory
WATCH_SECONDS = 0.01


@dataclass
class Sample:
    """One request. Times are seconds of `perf_counter`."""

    sent: float
    asked_tokens: int
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # the times of the events that had output
    usage: Usage = field(default_factory=Usage)
    error: str | None = None
    late: float = 0.0  # how far behind schedule this client sent the request
    turn: int = 0  # its position in its conversation


class Driver:
    """Sends one run's conversations, and keeps a `Sample` of each request."""

    def __init__(self, client: Client, model: str, settings: LoadSettings) -> None:
        self._client = client
        self._endpoint, self._pools = settings.endpoint, settings.pools
        self._body: dict[str, Any] = {
            "model": model,
            "temperature": settings.temperature,
            "stream_options": {"include_usage": True},
        }
        if settings.ignore_eos:
            self._body["ignore_eos"] = True

    async def run(
        self, level: Level, conversations: Iterator[Conversation], record: Callable[[Sample], None]
    ) -> float:
        """Sends all conversations.

        Returns the event loop's worst lag, which latencies may include.
        """
        users = int(level.value) if level.pacing == "concurrency" else 0
        conversations = _made_ahead(conversations, users)
        lag, due = 0.0, perf_counter()

        async def watch() -> None:
            nonlocal lag, due
            while True:
                await asyncio.sleep(due - perf_counter())
                lag, due = max(lag, perf_counter() - due), perf_counter() + WATCH_SECONDS

        async with asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(watch())
            if users:
                await self._keep_busy(users, conversations, record)
            else:
                await self._send_on_time(conversations, record)
            watcher.cancel()
        return max(lag, perf_counter() - due)

    async def _keep_busy(
        self, users: int, conversations: Iterator[Conversation], record: Callable[[Sample], None]
    ) -> None:
        async def user() -> None:
            for conversation in conversations:
                await self.converse(conversation, record)

        async with asyncio.TaskGroup() as tasks:
            for _ in range(users):
                tasks.create_task(user())
                await asyncio.sleep(0)  # or no request would leave until all were begun

    async def _send_on_time(
        self, conversations: Iterator[Conversation], record: Callable[[Sample], None]
    ) -> None:
        async with asyncio.TaskGroup() as tasks:
            start = perf_counter()
            for conversation in conversations:  # arrivals never wait for answers
                due = start + conversation.arrival
                await asyncio.sleep(due - perf_counter())
                tasks.create_task(self.converse(conversation, record, due))

    async def converse(
        self, conversation: Conversation, record: Callable[[Sample], None], due: float | None = None
    ) -> None:
        """Sends a conversation's turns one after another, and stops at the first that fails."""
        history: list[Message] = []
        for number, turn in enumerate(conversation.turns):
            history += turn
            sample = Sample(perf_counter(), conversation.output_tokens, turn=number)
            sample.late, due = (sample.sent - due if due else 0.0), None
            try:
                history.append({"role": "assistant", "content": await self._ask(history, sample)})
            except ServerError as error:
                sample.error = str(error)
            sample.ended = perf_counter()
            record(sample)
            if sample.error:
                return

    async def _ask(self, history: list[Message], sample: Sample) -> str:
        if self._pools:
            await self._pool([message["content"] for message in history], sample)
            return ""
        body = self._body | {"max_tokens": sample.asked_tokens}
        if self._endpoint == "chat":
            path, body["messages"] = "/v1/chat/completions", history
        else:
            path, body["prompt"] = "/v1/completions", "\n".join(m["content"] for m in history)
        pieces = []
        async for chunk in self._client.stream(path, body):
            sample.usage = chunk.usage or sample.usage
            for choice in chunk.choices or ():
                # An event with only a role is no token. If an answer has no text, its end counts as
                # one.
                silent = choice.finish_reason and not sample.arrivals
                if choice.has_output or silent:
                    sample.arrivals.append(perf_counter())
                    pieces.append(choice.content)
        return "".join(pieces)

    async def _pool(self, texts: list[str], sample: Sample) -> None:
        body: dict[str, Any] = {"input": texts, "encoding_format": "base64"}
        if self._endpoint == "rerank":  # the warm-up has only one text
            body = {"query": texts[0], "documents": texts[1:] or texts}
        body["model"] = self._body["model"]
        sample.usage = await self._client.usage_of(f"/v1/{self._endpoint}", body)
        sample.usage.completion_tokens = 0
        sample.arrivals.append(perf_counter())


def _made_ahead(conversations: Iterator[Conversation], least: int) -> Iterator[Conversation]:
    """Makes prompts before the run, since making one during it stalls all requests in flight."""
    made, deadline = list(itertools.islice(conversations, least)), perf_counter() + AHEAD_SECONDS
    while perf_counter() < deadline and (conversation := next(conversations, None)):
        made.append(conversation)
    return itertools.chain(made, conversations)
