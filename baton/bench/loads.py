"""What each load sends. Text is made just before it is needed, as a trace may hold gigabytes."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from baton.bench.files import TRACE_BLOCK_TOKENS, TracedRequest, read_prompts, read_trace
from baton.bench.settings import LoadSettings
from baton.client import Message
from baton.proto.errors import SetupError

DEFAULT_REQUESTS = 32


@dataclass(frozen=True)
class Conversation:
    turns: list[list[Message]]  # what each request adds to the history
    output_tokens: int
    recorded: float = 0.0  # seconds from the start of the trace


class Load:
    def __init__(self, settings: LoadSettings) -> None:
        self._settings = settings
        self._prompts = read_prompts(settings.prompts) if settings.prompts else []
        self._trace = read_trace(settings.trace)[: settings.requests] if settings.trace else []
        if settings.endpoint == "completions":
            messages = (message for prompt in self._prompts for message in prompt.messages)
            if not all(isinstance(message.get("content"), str) for message in messages):
                raise SetupError(f"{settings.prompts} has messages that need --endpoint chat")
        # Each run goes on in the file, so that it finds as little as possible cached.
        self._unsent = itertools.cycle(self._prompts)
        self.count = len(self._trace) or settings.requests or len(self._prompts) or DEFAULT_REQUESTS
        self.turns = settings.turns if settings.load == "multi-turn" else 1

    def __str__(self) -> str:
        settings = self._settings
        if file := settings.trace or settings.prompts:
            return f"{file.name} at scale {settings.trace_scale:g}" if self._trace else file.name
        prefix = f"{settings.prefix_tokens} + " if settings.load == "shared-prefix" else ""
        return f"{settings.load}, {prefix}{settings.input_tokens} in, {settings.output_tokens} out"

    def conversations(self, words: Sequence[str], seed: str) -> Iterator[Conversation]:
        """Those of one run. Runs with different seeds share no made-up text."""
        settings = self._settings

        def text(name: object, tokens: int) -> str:
            """One name gives one text, of which a shorter one is a prefix."""
            return "".join(random.Random(f"{seed} {name}").choices(words, k=tokens))

        for number in range(self.count):
            if self._prompts:
                prompt = next(self._unsent)
                yield Conversation([prompt.messages], prompt.max_tokens or settings.output_tokens)
            elif self._trace:
                request = self._trace[number]
                content = "".join(text(*block) for block in self._blocks(request, number))
                output = max(1, round(request.output_length * settings.trace_scale))
                recorded = (request.timestamp - self._trace[0].timestamp) / 1000
                yield Conversation([_user(content)], output, recorded)
            else:
                prefix = ""
                if settings.load == "shared-prefix":
                    prefix = text(f"prefix {number % settings.prefixes}", settings.prefix_tokens)
                turns = [text((number, turn), settings.input_tokens) for turn in range(self.turns)]
                yield Conversation([_user(prefix + turn) for turn in turns], settings.output_tokens)

    def _blocks(self, request: TracedRequest, number: int) -> Iterator[tuple[object, int]]:
        """Each block's name and scaled length. Tokens that no hash covers are shared with none."""
        scale, start = self._settings.trace_scale, 0
        for index, name in enumerate([*request.hash_ids, f"rest {number}"], 1):
            limit = index * TRACE_BLOCK_TOKENS if isinstance(name, int) else request.input_length
            end = math.ceil(min(limit, request.input_length) * scale)
            yield name, end - start
            start = end


def _user(content: str) -> list[Message]:
    return [{"role": "user", "content": content.lstrip()}]
