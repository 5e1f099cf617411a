"""One request being answered: its prompts go to the backend, and its outputs become deltas."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from typing import Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from baton.models.task_config import TaskConfig
from baton.proto.control import FinishReason, Output
from baton.proto.sampling import Logprob
from baton.services.gateway.backend import Backend, OutputStream
from baton.services.gateway.beam_search import BeamSearch
from baton.services.gateway.prompt.builder import (
    Prompt,
)
from baton.services.gateway.prompt.grammar.validation import ReplyValidator
from baton.services.gateway.prompt.tokenizer import Tokenizer
from baton.services.gateway.reply.detokenizer import Detokenizer
from baton.services.gateway.reply.output_processor import OutputProcessor
from baton.services.gateway.reply.parser import ReplyParser
from baton.services.gateway.request import MARK_SECONDS, Delta, TextRequest, join_deltas
from baton.services.gateway.telemetry.metrics import Metrics
from baton.services.gateway.telemetry.records import RequestTrace
from baton.services.gateway.tenants import current_tenant
from baton.services.router import Admission, Trace, Unfinished

# How much of one request the event loop handles before it turns to the others.
_TOKENS_PER_TURN, _ARRIVALS_PER_TURN, _DELTAS_PER_JOIN = 2**16, 16, 256

_Item = TypeVar("_Item")
_UNKNOWN = Logprob(0.0, [], [])  # stands in while events that the client has are replayed


class RunIdentity(Struct, array_like=True):
    """What a run has drawn or learnt, and one that resumes its stream takes over."""

    id: str
    secret: str
    created: int
    seed: int
    weights: str
    cached_tokens: int


class JournalEntry(Struct, array_like=True, omit_defaults=True):
    """The least of a delta from which it can be made again."""

    choice: int
    tokens: list[int]
    finish: FinishReason | None = None  # the worker's: a stop string is found again

    @classmethod
    def of(cls, delta: Delta) -> Self:
        return cls(delta.choice, delta.tokens, None if delta.stop_string else delta.finish)


class Run:
    """One request from its prepared prompts to its last token, with its usage and its trace."""

    def __init__(
        self,
        request: TextRequest,
        prompts: list[Prompt],
        *,
        model: str,
        tokenizer: Tokenizer,
        config: TaskConfig,
        backend: Backend,
        metrics: Metrics,
        stop_ids: frozenset[int],
        arrived: float,
        validator: ReplyValidator | None,
    ) -> None:
        self.id, self.created = secrets.token_hex(16), int(time.time())
        self.secret = secrets.token_hex(16)  # unlike the id it is never logged
        self.is_token_by_token = False  # True gives each token a delta of its own
        self.request, self.prompts = request, prompts
        self.model = model  # the name that the response gives
        self.tokenizer, self.config, self._backend = tokenizer, config, backend
        self.metrics = metrics.of(model)
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self.cached_tokens = 0
        self.completion_tokens = 0
        # Each prompt's log-probabilities, from its second token on. Set before its first delta.
        self.prompt_logprobs: list[list[Logprob]] = [[] for _ in prompts]
        self.embeddings = [b""] * len(prompts)  # float32 bytes, set at the same time
        self.prompt_experts: dict[int, bytes] = {}  # by prompt; see `Output.prompt_experts`
        self._stop_ids, self._validator = stop_ids, validator
        self._arrived = arrived
        self._seconds = {"tokenize": time.monotonic() - arrived}
        self._traces: list[Trace] = []
        self._admission, self._owner = Admission(), current_tenant.get().owner
        self._parsers: list[ReplyParser] = []
        self._processors: dict[int, OutputProcessor] = {}  # by choice
        self._replayed: dict[int, list[int]] = {}  # the tokens of each choice that `replay` met

    @property
    def system_fingerprint(self) -> str | None:
        """The identity of the weights that serve this run. None until a worker has named them."""
        return f"fp_{weights[:16]}" if (weights := self._admission.weights) else None

    @property
    def identity(self) -> RunIdentity:
        seed, weights = self.prompts[0].params.seed, self._admission.weights
        return RunIdentity(self.id, self.secret, self.created, seed, weights, self.cached_tokens)

    def new_parser(self, choice: int) -> ReplyParser:
        self._parsers.append(ReplyParser(self.prompts[0].parser_config, f"{self.secret} {choice}"))
        return self._parsers[-1]

    def mark_conversation(self) -> None:
        """Has the workers keep the conversation if it is expected back. Call it after parsing."""
        has_calls = any(parser.has_complete_call for parser in self._parsers)
        seconds = max(self.request.cache_seconds, MARK_SECONDS * has_calls)
        if seconds and self._admission.mark:
            self._admission.mark(self._owner, seconds)

    def replay(self, identity: RunIdentity, entries: Iterable[JournalEntry]) -> list[Delta]:
        """Takes the place of an earlier run of this request, and makes its deltas again.

        They lack their log-probabilities. `deltas` then yields only what follows them.
        """
        self.id, self.secret, self.created = identity.id, identity.secret, identity.created
        self._admission.weights, self._admission.resumes = identity.weights, True
        self.cached_tokens, deltas = identity.cached_tokens, []
        change = identity.seed ^ self.prompts[0].params.seed  # the others' follow from the first's
        for number, prompt in enumerate(self.prompts):
            prompt.params = replace(prompt.params, seed=prompt.params.seed ^ change)
            if self.request.prompt_logprobs is not None:
                self.prompt_logprobs[number] = [_UNKNOWN] * (len(prompt.tokens) - 1)
        for entry in entries:
            tokens = self._replayed.setdefault(entry.choice, [])
            output = Output(0, 0, len(tokens), entry.tokens, entry.finish)
            output.logprobs = [_UNKNOWN] * len(entry.tokens)
            deltas.append(self._processor(entry.choice).process(output))
            tokens += entry.tokens
            self.completion_tokens += len(entry.tokens)
        return deltas

    async def validate_replay(self, deltas: list[Delta]) -> None:
        """Shows the replayed deltas to the validator, which needs each value from its start."""
        if self._validator:
            by_choice = ([each for each in deltas if each.choice == at] for at in self._replayed)
            await self._validator.check(list(map(join_deltas, by_choice)))

    def trace(self) -> RequestTrace:
        """Where the request went and how long that took. The route is that of its first prompt."""
        traces, seconds = self._traces, dict(self._seconds)
        route = traces[0].route if traces else None
        if route:
            seconds["route"] = traces[0].routing_seconds
            seconds.update(traces[0].stages.items())
        return RequestTrace(
            id=self.id,
            workers=list(dict.fromkeys(name for trace in traces for name in trace.workers)),
            worker=route.worker if route else None,
            source=route.source if route else None,
            lender=route.lender if route else None,
            reason=route.reason if route else None,
            failovers=sum(trace.failovers for trace in traces),
            migrations=sum(trace.migrations for trace in traces),
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            completion_tokens=self.completion_tokens,
            seconds={name: round(value, 6) for name, value in seconds.items()},
        )

    def deltas(self) -> AsyncGenerator[list[Delta], None]:
        """Starts generating, and yields the deltas as they arrive. Closing it cancels the rest."""
        parts = [(at, only) for at in range(len(self.prompts)) for only in self._unfinished(at)]
        streams = [self._prompt_deltas(*part) for part in parts]
        if len(streams) == 1:
            return streams[0]
        allowed = len(self.request.sampling.allowed_token_ids or ())
        return _merge(streams, [len(self.prompts[at].tokens) + allowed for at, _ in parts])

    async def choices(self) -> list[Delta]:
        """Generates to the end, and returns one joined delta for each choice."""
        # Joined as they come: a million small deltas would make each garbage collection a pause.
        joined: dict[int, list[Delta]] = defaultdict(list)
        recent: dict[int, list[Delta]] = defaultdict(list)
        async with aclosing(self.deltas()) as arrivals:
            async for deltas in arrivals:
                for delta in deltas:
                    if len(recent[delta.choice]) == _DELTAS_PER_JOIN:
                        joined[delta.choice].append(join_deltas(recent.pop(delta.choice)))
                    recent[delta.choice].append(delta)
        return [join_deltas(joined[index] + recent[index]) for index in sorted(recent)]

    def _unfinished(self, number: int) -> Iterator[Unfinished]:
        """A prompt's open choices: those without output together, and each other alone."""
        n = self.request.sampling.n
        outputs = [self._replayed.get(number * n + index) for index in range(n)]
        if fresh := tuple(index for index in range(n) if outputs[index] is None):
            yield Unfinished(fresh)
        for index, output in enumerate(outputs):
            if output is not None and not self._processor(number * n + index).finished:
                yield Unfinished((index,), tuple(output))

    async def _prompt_deltas(
        self, number: int, only: Unfinished
    ) -> AsyncGenerator[list[Delta], None]:
        prompt, n = self.prompts[number], self.request.sampling.n
        processors = {index: self._processor(number * n + index) for index in only.choices}
        meters = {index: self.metrics.meter(self._arrived) for index in only.choices}
        scoring_only, started = self.request.max_tokens == 0, False
        generation = self._generate(prompt, only)
        self._traces.append(generation.trace)
        async with generation:
            async for outputs in generation:
                if not started:
                    started = True
                    self._seconds.setdefault("first_token", time.monotonic() - self._arrived)
                    added = len(prompt.arranged or prompt.tokens) - len(prompt.tokens)
                    cached = max(generation.cached_tokens - added, 0)
                    self.cached_tokens += 0 if self._replayed else cached
                    if generation.prompt_logprobs:
                        self.prompt_logprobs[number] = generation.prompt_logprobs
                    self.embeddings[number] = outputs[0].embedding or b""
                    self.metrics.count_prompt(len(prompt.tokens), cached)
                deltas, now = [], time.monotonic()
                joined = outputs if len(outputs) == 1 else _merge_by_choice(outputs)
                for output in _split(joined) if self.is_token_by_token else joined:
                    if output.prompt_experts:
                        self.prompt_experts.setdefault(number, output.prompt_experts)
                    processor = processors.get(output.choice)
                    if processor is None or processor.finished:
                        continue
                    delta = processor.process(output)
                    if scoring_only:
                        delta = Delta(delta.choice, 0, "", [], [], [], "length")
                    if processor.finished and not output.finish:
                        generation.stop(output.choice)
                    self.completion_tokens += len(delta.tokens)
                    meters[output.choice].record(delta, now)
                    deltas.append(delta)
                if self._validator:
                    await self._validator.check(deltas)
                yield deltas

    def _generate(self, prompt: Prompt, only: Unfinished) -> OutputStream:
        backend, n = self._backend, self.request.sampling.n
        tokens, params, beams = prompt.arranged or prompt.tokens, prompt.params, self.request.beams
        if beams or n > 1 or len(self.prompts) > 1:
            params = replace(params, request_id=int(self.id[:15], 16))
        if begun := len(only.output):  # the default `max_tokens` shrinks with the fleet's context
            most = max(params.max_tokens, begun + 1)
            params = replace(params, max_tokens=most, prompt_logprobs=None)
        if beams:
            return BeamSearch(
                backend,
                tokens,
                params,
                n,
                beams,
                self._stop_ids,
                self._admission,
                prompt.media,
            )
        return backend.generate(tokens, params, n, self._admission, prompt.media, only)

    def _processor(self, choice: int) -> OutputProcessor:
        if choice not in self._processors:
            sampling = self.request.sampling
            prompt = self.prompts[choice // sampling.n]
            context = prompt.tokens if prompt.is_continued else ()
            detokenizer = Detokenizer(self.tokenizer.backend, context, prompt.skipped_ids)
            self._processors[choice] = OutputProcessor(choice, detokenizer, prompt.stops, sampling)
        return self._processors[choice]


def _split(outputs: Iterable[Output]) -> Iterator[Output]:
    """Outputs that have log-probabilities, as one for each token."""
    for output in outputs:
        for at in range(max(count := len(output.tokens), 1)):
            yield replace(
                output,
                position=output.position + at,
                tokens=output.tokens[at : at + 1],
                logprobs=(output.logprobs or [])[at : at + 1],
                finish=output.finish if at >= count - 1 else None,
            )


def _merge_by_choice(outputs: list[Output]) -> Iterable[Output]:
    """Joins each choice's outputs, so that a gateway that is behind does less for each token."""
    joined: dict[int, Output] = {}
    for output in outputs:
        if (first := joined.setdefault(output.choice, output)) is not output:
            first.tokens += output.tokens
            first.finish = output.finish
            if first.logprobs and output.logprobs:
                first.logprobs += output.logprobs
            if first.experts and output.experts:
                first.experts += output.experts
    return joined.values()


async def _merge(
    streams: list[AsyncGenerator[_Item, None]], sizes: list[int]
) -> AsyncGenerator[_Item, None]:
    """Yields the items of all streams as they arrive. The first failure ends them all.

    `sizes` counts the tokens that each stream hashes and sends when it starts.
    """
    arrivals: asyncio.Queue[_Item | Exception | None] = asyncio.Queue()

    async def pump(stream: AsyncGenerator[_Item, None]) -> None:
        try:
            async with aclosing(stream):
                async for item in stream:
                    arrivals.put_nowait(item)
            arrivals.put_nowait(None)
        except Exception as error:
            arrivals.put_nowait(error)

    pumps, started = [], 0
    try:
        for stream, size in zip(streams, sizes, strict=True):
            pumps.append(asyncio.create_task(pump(stream)))
            if (started := started + size) > _TOKENS_PER_TURN:
                started = 0
                await asyncio.sleep(0)
        for _ in pumps:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
                if arrivals.qsize() % _ARRIVALS_PER_TURN == _ARRIVALS_PER_TURN - 1:
                    await asyncio.sleep(0)
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.gather(*pumps, return_exceptions=True)
