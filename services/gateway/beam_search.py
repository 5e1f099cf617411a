"""Beam search, as `transformers` does it, over one-token requests that share the prefix cache."""

import asyncio
from typing import NamedTuple, Self

from msgspec.structs import replace

from baton.proto.control import Output
from baton.proto.media import PromptMedia
from baton.proto.sampling import Logprob, SamplingParams
from baton.services.gateway.backend import Backend, OutputStream
from baton.services.gateway.request import BeamSearchParams
from baton.services.router import Admission


class _Beam(NamedTuple):
    total: float  # the sum of its tokens' log-probabilities
    tokens: list[int]
    logprobs: list[Logprob]


class BeamSearch:
    """An `OutputStream` whose `n` choices all arrive at the end, the best first."""

    def __init__(
        self,
        backend: Backend,
        prompt: list[int],
        params: SamplingParams,
        n: int,
        beams: BeamSearchParams,
        stop_ids: frozenset[int],
        admission: Admission,
        media: PromptMedia | None,
    ) -> None:
        self._backend, self._prompt, self._params = backend, prompt, params
        self._n, self._beams, self._stop_ids = n, beams, stop_ids
        self._admission, self._media, self._done = admission, media, False
        # Enough candidates that `width` remain even if all the stop tokens are among them.
        candidates = max(beams.width + len(stop_ids), params.logprobs or 0)
        self._step = SamplingParams(
            max_tokens=1,
            temperature=0,
            logprobs=candidates,
            priority=params.priority,
            request_id=params.request_id,
            cache_salt=params.cache_salt,
            owner=params.owner,
            adapter=params.adapter,
        )
        # The first step computes the prompt, so its trace and cache hits are those of the search.
        first = replace(self._step, prompt_logprobs=params.prompt_logprobs)
        self._first = backend.generate(prompt, first, 1, admission, media)
        self.trace = self._first.trace
        self.cached_tokens = 0
        self.prompt_logprobs: list[Logprob] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Output]:
        if self._done:
            raise StopAsyncIteration
        self._done, outputs = True, []
        for choice, beam in enumerate((await self._search())[: self._n]):
            output = Output(0, choice, 0, beam.tokens)
            output.finish = "stop" if beam.tokens[-1] in self._stop_ids else "length"
            if (count := self._params.logprobs) is not None:
                output.logprobs = [
                    Logprob(each.value, each.top_ids[:count], each.top_values[:count])
                    for each in beam.logprobs
                ]
            outputs.append(output)
        return outputs

    def stop(self, choice: int) -> None:
        pass

    async def _search(self) -> list[_Beam]:
        width, limit = self._beams.width, self._params.max_tokens
        running: list[_Beam] = [_Beam(0.0, [], [])]
        finished: list[_Beam] = []
        tops = [await _top(self._first)]
        self.cached_tokens = self._first.cached_tokens
        self.prompt_logprobs = self._first.prompt_logprobs
        for length in range(1, limit + 1):
            ranked = sorted(
                (
                    (beam.total + value, token, value, beam, top)
                    for beam, top in zip(running, tops, strict=True)
                    for token, value in zip(top.top_ids, top.top_values, strict=True)
                ),
                key=lambda candidate: -candidate[0],
            )
            running = []
            for place, (total, token, value, parent, top) in enumerate(ranked):
                ends = token in self._stop_ids or length == limit
                if place < width if ends else len(running) < width:
                    scores = [*parent.logprobs, replace(top, value=value)]
                    beam = _Beam(total, [*parent.tokens, token], scores)
                    (finished if ends else running).append(beam)
            finished = sorted(finished, key=self._score, reverse=True)[:width]
            if not running or (
                len(finished) == width and self._score(running[0]) <= self._score(finished[-1])
            ):
                break
            tops = await self._extend(running)
        return finished

    async def _extend(self, beams: list[_Beam]) -> list[Logprob]:
        """The next token's candidates for each beam."""
        steps = (
            self._backend.generate(
                self._prompt + b.tokens, self._step, 1, self._admission, self._media
            )
            for b in beams
        )
        tasks = [asyncio.create_task(_top(step)) for step in steps]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _score(self, beam: _Beam) -> float:
        return float(beam.total / len(beam.tokens) ** self._beams.length_penalty)


async def _top(generation: OutputStream) -> Logprob:
    async with generation:
        (output,) = await anext(generation)
    assert output.logprobs is not None
    return output.logprobs[0]
