"""From a `TextRequest`, through the router, to a stream of `Delta`s."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import TypeVar

from baton.proto.sampling import Logprob
from baton.services.gateway.choice import Choice
from baton.services.gateway.detokenizer import Detokenizer
from baton.services.gateway.metrics import Metrics
from baton.services.gateway.prompts import GenerationConfig, Prompt, PromptBuilder
from baton.services.gateway.request import Delta, TextRequest
from baton.services.gateway.tokenizer import Tokenizer
from baton.services.router import Router

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Pipeline:
    model: str
    tokenizer: Tokenizer
    defaults: GenerationConfig
    router: Router
    metrics: Metrics

    async def prepare(self, request: TextRequest) -> "Run":
        """Checks and tokenizes. No worker hears of the request before `Run.deltas` is read."""
        arrived = time.monotonic()
        builder = PromptBuilder(request, self.tokenizer, self.defaults, self.router.limits())
        return Run(self, request, await asyncio.to_thread(builder.build), arrived)


class Run:
    """One request being answered."""

    def __init__(
        self, pipeline: Pipeline, request: TextRequest, prompts: list[Prompt], arrived: float
    ) -> None:
        self.pipeline = pipeline
        self.request = request
        self.prompts = prompts
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self.cached_tokens = 0
        self.completion_tokens = 0
        # For each prompt, from its second token on. Set before the prompt's first delta.
        self.prompt_logprobs: list[list[Logprob]] = [[] for _ in prompts]
        self._arrived = arrived

    def deltas(self) -> AsyncGenerator[list[Delta], None]:
        """Whatever has arrived, never empty. Closing it early cancels the rest."""
        streams = [self._prompt_deltas(number) for number in range(len(self.prompts))]
        return streams[0] if len(streams) == 1 else _merge(streams)

    async def _prompt_deltas(self, number: int) -> AsyncGenerator[list[Delta], None]:
        pipeline, prompt, n = self.pipeline, self.prompts[number], self.request.sampling.n
        choices = [self._choice(prompt, number * n + index) for index in range(n)]
        meters = [pipeline.metrics.meter(self._arrived) for _ in choices]
        scoring_only, started = self.request.max_tokens == 0, False
        async with pipeline.router.generate(prompt.tokens, prompt.params, n) as generation:
            async for outputs in generation:
                if not started:
                    started = True
                    self.cached_tokens += generation.cached_tokens
                    self.prompt_logprobs[number] = generation.prompt_logprobs or []
                    pipeline.metrics.count_prompt(len(prompt.tokens), generation.cached_tokens)
                deltas, now = [], time.monotonic()
                for output in outputs:
                    choice = choices[output.choice]
                    if choice.finished:  # at a stop string, earlier in this list
                        continue
                    delta = choice.advance(output)
                    if scoring_only:
                        delta = Delta(delta.choice, 0, "", [], [], [], "length")
                    if choice.finished and not output.finish:
                        generation.stop(output.choice)
                    self.completion_tokens += len(delta.tokens)
                    meters[output.choice].record(delta, now)
                    deltas.append(delta)
                if deltas:
                    yield deltas

    def _choice(self, prompt: Prompt, index: int) -> Choice:
        stop = self.request.sampling.stop
        detokenizer = Detokenizer(self.pipeline.tokenizer, prompt.tokens)
        stops = [stop] if isinstance(stop, str) else stop
        return Choice(index, detokenizer, stops, prompt.params.min_tokens)


async def _merge(streams: list[AsyncGenerator[_Item, None]]) -> AsyncGenerator[_Item, None]:
    """The items of all streams as they come. The first failure ends them all."""
    arrivals: asyncio.Queue[_Item | Exception | None] = asyncio.Queue()

    async def pump(stream: AsyncGenerator[_Item, None]) -> None:
        try:
            async with aclosing(stream):
                async for item in stream:
                    arrivals.put_nowait(item)
            arrivals.put_nowait(None)
        except Exception as error:
            arrivals.put_nowait(error)

    pumps = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for _ in pumps:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)
