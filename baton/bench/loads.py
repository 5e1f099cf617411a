"""The conversations of each kind of load. Text is made on demand: a trace may hold gigabytes."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from baton.bench.files import TRACE_BLOCK_TOKENS, TracedRequest, read_prompts, read_trace
from baton.bench.pictures import with_pictures
from baton.bench.settings import MAX_COUNT, Level, LoadSettings
from baton.client import Message
from baton.proto.errors import SetupError

# A run's default size, such that its start and its end are a small part of it.
LEAST_REQUESTS, REQUESTS_A_USER, ARRIVAL_SECONDS = 32, 4, 30
QUERY_TOKENS = 16  # of a rerank request


@dataclass(frozen=True)
class Conversation:
    turns: list[list[Message]]  # what each request adds to the history
    output_tokens: int
    arrival: float = 0.0  # seconds from the start of the run


class Load:
    """Makes each run's conversations, from a prompt file, a trace or made-up text."""

    def __init__(self, settings: LoadSettings) -> None:
        self._settings = settings
        self._prompts = read_prompts(settings.prompts) if settings.prompts else []
        self._trace = read_trace(settings.trace)[: settings.requests] if settings.trace else []
        if settings.endpoint != "chat":
            messages = (message for prompt in self._prompts for message in prompt.messages)
            if not all(isinstance(message.get("content"), str) for message in messages):
                raise SetupError(f"{settings.prompts} has messages that need --endpoint chat")
        # Each run continues in the file where the last one stopped, to avoid cache hits.
        self._unsent = itertools.cycle(self._prompts)
        self.turns = settings.turns if settings.has_turns else 1

    def __str__(self) -> str:
        settings = self._settings
        if settings.pools:
            texts = settings.prompts.name if settings.prompts else f"{settings.input_tokens} in"
            return f"{settings.endpoint}, {settings.batch_size} a request, {texts}"
        if file := settings.trace or settings.prompts:
            return f"{file.name} at scale {settings.trace_scale:g}" if self._trace else file.name
        prefix = f"{settings.prefix_tokens} + " * (settings.load in ("shared-prefix", "agent"))
        if settings.images:
            prefix = f"{settings.images} pictures of {settings.image_size} px + {prefix}"
        return f"{settings.load}, {prefix}{settings.input_tokens} in, {settings.output_tokens} out"

    def count(self, level: Level) -> int:
        """The number of conversations in one run."""
        batches = math.ceil(len(self._prompts) / self._settings.batch_size)
        if given := len(self._trace) or self._settings.requests or batches:
            return given
        factor = REQUESTS_A_USER if level.pacing == "concurrency" else ARRIVAL_SECONDS
        return min(max(LEAST_REQUESTS, math.ceil(factor * level.value)), MAX_COUNT)

    def conversations(
        self, level: Level, words: Sequence[str], seed: str
    ) -> Iterator[Conversation]:
        """The conversations of one run. Runs with different seeds share no made-up text."""
        settings = self._settings

        def text(name: object, tokens: int) -> str:
            """Made-up text that depends only on `name`. A shorter one is a prefix of a longer."""
            return "".join(random.Random(f"{seed} {name}").choices(words, k=tokens))

        def prefix(number: int) -> str:
            is_shared = settings.load == "shared-prefix"
            return text(f"prefix {number % settings.prefixes}", settings.prefix_tokens * is_shared)

        def one_input(number: int, place: int) -> str:
            if self._prompts:
                return "\n".join(message["content"] for message in next(self._unsent).messages)
            return prefix(number) + text((number, place), settings.input_tokens)

        system = text("system", settings.prefix_tokens * (settings.load == "agent")).lstrip()
        for number, arrival in enumerate(self._arrivals(level)):
            if settings.pools:  # a message for each input, after any query
                texts = [one_input(number, place) for place in range(settings.batch_size)]
                if settings.endpoint == "rerank":
                    texts.insert(0, text(f"query {number}", QUERY_TOKENS))
                turns, output = [[message for each in texts for message in _user(each)]], 0
            elif self._prompts:
                prompt = next(self._unsent)
                turns, output = [prompt.messages], prompt.max_tokens or settings.output_tokens
            elif self._trace:
                request = self._trace[number]
                content = "".join(text(*block) for block in self._blocks(request, number))
                turns = [_user(content)]
                output = max(1, round(request.output_length * settings.trace_scale))
            else:
                texts = [text((number, turn), settings.input_tokens) for turn in range(self.turns)]
                turns, output = [_user(prefix(number) + t) for t in texts], settings.output_tokens
            if settings.images:
                pictures = f"{seed} {number}", settings.images, settings.image_size
                turns[0] = [with_pictures(turns[0][0], *pictures)]
            if settings.load == "agent":
                turns[0].insert(0, {"role": "system", "content": system})
            yield Conversation(turns, output, arrival)

    def _arrivals(self, level: Level) -> list[float]:
        """Each conversation's start time, which is the same for every server."""
        count = self.count(level)
        if level.pacing == "speed":
            start = self._trace[0].timestamp
            return [(request.timestamp - start) / 1000 / level.value for request in self._trace]
        if level.pacing == "concurrency" or count == 1:
            return [0.0] * count
        # Between two of its arrivals, those of a Poisson process are uniform. Fixing the first
        # and the last makes the mean gap exact.
        clock, last = random.Random(0), (count - 1) / level.value
        return [0.0, *sorted(clock.uniform(0, last) for _ in range(count - 2)), last]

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
