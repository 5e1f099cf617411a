"""From a `TextRequest`, through the router, to a stream of `Delta`s."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
from tokenizers import Encoding

from baton.models.loading.hub import Checkpoint, fetch_checkpoint, list_modules
from baton.proto.control import Output
from baton.proto.sampling import Adapter, Logprob
from baton.services.common.settings import GatewaySettings
from baton.services.gateway.adapters.names import UNNAMED
from baton.services.gateway.backend import Backend, Tokens
from baton.services.gateway.beam_search import BeamSearch
from baton.services.gateway.errors import ApiError, bad_field
from baton.services.gateway.offload import offload
from baton.services.gateway.prompt.builder import (
    GenerationConfig,
    Prompt,
    PromptBuilder,
    load_generation_config,
)
from baton.services.gateway.prompt.control_tokens import MarkedText, SplicedEncoding
from baton.services.gateway.prompt.grammar.compiler import GrammarCompiler
from baton.services.gateway.prompt.grammar.lark import grammar_parts
from baton.services.gateway.prompt.template import ChatTemplate
from baton.services.gateway.prompt.tokenizer import Tokenizer
from baton.services.gateway.reply.output_processor import Choice
from baton.services.gateway.request import Chat, Delta, Json, TextRequest, join_deltas
from baton.services.gateway.telemetry.metrics import Metrics
from baton.services.gateway.tenants import confine
from baton.services.router import Admission, ServingError, Trace

# Prompts up to this size take about a millisecond, which is less than a busy loop's detour through
# a thread.
INLINE_BYTES = 4096
MAX_TOKENIZED_CHARACTERS = MAX_TOKENIZED_TOKENS = 2_000_000
# How much of one request the event loop handles before it turns to the others.
_TOKENS_PER_TURN, _ARRIVALS_PER_TURN, _DELTAS_PER_JOIN = 2**16, 16, 256

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Pipeline:
    names: list[str]  # of the model; answers give the first
    adapters: Mapping[str, Adapter]
    tokenizer: Tokenizer
    template: ChatTemplate
    defaults: GenerationConfig
    backend: Backend
    metrics: Metrics
    normalizes_embeddings: bool = True  # as the checkpoint's modules.json says
    grammars: GrammarCompiler = field(default_factory=GrammarCompiler)

    @property
    def model(self) -> str:
        return self.names[0]

    @property
    def max_model_len(self) -> int | None:
        """Only workers know it."""
        try:
            return self.backend.limits().max_model_len
        except ServingError:
            return None

    def adapter_for(self, name: str, param: str = "model") -> Adapter | None:
        """None for the model itself. A name of neither gets a 404."""
        if name in self.names or name in UNNAMED:
            return None
        if (adapter := self.adapters.get(name)) is None:
            message = f"The model {name[:200]!r} does not exist. This is {self.model!r}."
            raise ApiError(404, message, param=param, code="model_not_found")
        return adapter

    async def prepare(self, request: TextRequest) -> "Run":
        """Checks and tokenizes. No worker hears of the request before `Run.deltas` is read."""
        arrived = time.monotonic()
        request.handling = confine(request.handling)
        adapter = self.adapter_for(request.model, request.model_field)
        limits = self.backend.limits()
        builder = PromptBuilder(
            request, adapter, self.tokenizer, self.template, self.defaults, limits
        )
        sampling = request.sampling
        sources = [request.prompts, sampling.bad_words, sampling.allowed_token_ids]
        size = len(msgspec.json.encode(sources))
        prompts = builder.build() if size <= INLINE_BYTES else await offload(builder.build, size)
        await self._add_grammar(request, prompts)
        return Run(self, request, prompts, builder.stop_ids(), arrived)

    async def _add_grammar(self, request: TextRequest, prompts: list[Prompt]) -> None:
        # Only a chat has rules for its reply, and it is its request's one prompt.
        chat = request.prompts[0] if isinstance(request.prompts[0], Chat) else None
        parts = grammar_parts(request.shape, chat, prompts[0].rules, self.tokenizer.added_ids.get)
        if not parts:
            return
        name = request.shape.field if request.shape and not (chat and chat.must_call) else "tools"
        # The first two would keep a grammar from ending.
        clashes = {
            "min_tokens": request.sampling.min_tokens,
            "ignore_eos": request.sampling.ignore_eos,
            "use_beam_search": request.beams,
        }
        for other in filter(clashes.get, clashes):
            raise bad_field(other, f"does not go with the grammar of `{name}`")
        grammar = await self.grammars.compile(name, parts, request.handling.cache_salt)
        for prompt in prompts:
            prompt.params = msgspec.structs.replace(prompt.params, grammar=grammar)

    async def tokenize(
        self, name: str, source: str | Chat, add_special_tokens: bool | None = None
    ) -> tuple[str, Encoding | SplicedEncoding]:
        """The text and tokens of the field `name`, which need not fit the context."""
        special = isinstance(source, str) if add_special_tokens is None else add_special_tokens

        def work() -> tuple[str, Encoding | SplicedEncoding]:
            prompt = MarkedText(source) if isinstance(source, str) else self.template.render(source)
            text = prompt.text
            if len(text) > MAX_TOKENIZED_CHARACTERS:
                raise bad_field(name, f"may have {MAX_TOKENIZED_CHARACTERS} characters at most")
            if self.tokenizer.surplus(text, MAX_TOKENIZED_TOKENS):
                raise bad_field(name, f"may have {MAX_TOKENIZED_TOKENS} tokens at most")
            if isinstance(source, Chat):
                return text, self.template.control.encode(prompt, add_special_tokens=special)
            return text, self.tokenizer.backend.encode_batch([text], add_special_tokens=special)[0]

        return await offload(work, len(msgspec.json.encode(source)))


def load_pipeline(
    checkpoint: Checkpoint,
    tokenizer_name: str | None,
    settings: GatewaySettings,
    backend: Backend,
    adapters: Mapping[str, Adapter],
) -> Pipeline:
    source = checkpoint
    if tokenizer_name is not None and tokenizer_name != checkpoint.name:
        source = fetch_checkpoint(tokenizer_name, weights=False)
    tokenizer, defaults = Tokenizer(source.folder), load_generation_config(checkpoint.folder)
    template = ChatTemplate(tokenizer.pretrained, settings)
    names = settings.model_names(checkpoint.name)
    modules = list_modules(checkpoint.folder)
    normalizes = not modules or modules[-1][0] == "Normalize"
    return Pipeline(
        names, adapters, tokenizer, template, defaults, backend, Metrics(names[0]), normalizes
    )


class Run:
    """One request being answered."""

    def __init__(
        self,
        pipeline: Pipeline,
        request: TextRequest,
        prompts: list[Prompt],
        stop_ids: frozenset[int],
        arrived: float,
    ) -> None:
        self.id = secrets.token_hex(16)
        self.failed_with: int | None = None  # the status, if its stream was cut short
        self.pipeline = pipeline
        self.request = request
        self.prompts = prompts
        self.model = request.model if prompts[0].params.adapter else pipeline.model
        self.metrics = pipeline.metrics.of(self.model)
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self.cached_tokens = 0
        self.completion_tokens = 0
        # For each prompt, from its second token on. Set before the prompt's first delta.
        self.prompt_logprobs: list[list[Logprob]] = [[] for _ in prompts]
        self.embeddings = [b""] * len(prompts)  # likewise, and as `Output` has them
        self._stop_ids = stop_ids
        self._arrived = arrived
        self._seconds = {"tokenize": time.monotonic() - arrived}
        self._traces: list[Trace] = []
        self._admission = Admission()

    @property
    def system_fingerprint(self) -> str | None:
        """Names the weights that answer, from the first delta on. None if no worker names any."""
        return f"fp_{weights[:16]}" if (weights := self._admission.weights) else None

    def summary(self) -> Json:
        """Where it went and how long that took. Of several prompts, the route is the first's."""
        traces, seconds = self._traces, dict(self._seconds)
        route = traces[0].route if traces else None
        if route:
            seconds["route"] = traces[0].routing_seconds
            seconds.update(traces[0].stages.items())
        names = ("worker", "source", "lender", "reason")
        return {
            "id": self.id,
            "workers": list(dict.fromkeys(name for trace in traces for name in trace.workers)),
            **{name: getattr(route, name, None) for name in names},
            "failovers": sum(trace.failovers for trace in traces),
            "migrations": sum(trace.migrations for trace in traces),
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.completion_tokens,
            "seconds": {name: round(value, 6) for name, value in seconds.items()},
        }

    def deltas(self) -> AsyncGenerator[list[Delta], None]:
        """Whatever has arrived, never empty. Closing it early cancels the rest."""
        streams = [self._prompt_deltas(number) for number in range(len(self.prompts))]
        if len(streams) == 1:
            return streams[0]
        allowed = len(self.request.sampling.allowed_token_ids or ())
        return _merge(streams, [len(prompt.tokens) + allowed for prompt in self.prompts])

    async def choices(self) -> list[Delta]:
        """All of `deltas`, as one for each choice."""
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

    async def _prompt_deltas(self, number: int) -> AsyncGenerator[list[Delta], None]:
        prompt, n = self.prompts[number], self.request.sampling.n
        choices = [self._choice(prompt, number * n + index) for index in range(n)]
        meters = [self.metrics.meter(self._arrived) for _ in choices]
        scoring_only, started = self.request.max_tokens == 0, False
        generation = self._generate(prompt)
        self._traces.append(generation.trace)
        async with generation:
            async for outputs in generation:
                if not started:
                    started = True
                    self._seconds.setdefault("first_token", time.monotonic() - self._arrived)
                    self.cached_tokens += generation.cached_tokens
                    self.prompt_logprobs[number] = generation.prompt_logprobs or []
                    self.embeddings[number] = outputs[0].embedding or b""
                    self.metrics.count_prompt(len(prompt.tokens), generation.cached_tokens)
                deltas, now = [], time.monotonic()
                for output in outputs if len(outputs) == 1 else _one_a_choice(outputs):
                    choice = choices[output.choice]
                    delta = choice.advance(output)
                    if scoring_only:
                        delta = Delta(delta.choice, 0, "", [], [], [], "length")
                    if choice.finished and not output.finish:
                        generation.stop(output.choice)
                    self.completion_tokens += len(delta.tokens)
                    meters[output.choice].record(delta, now)
                    deltas.append(delta)
                yield deltas

    def _generate(self, prompt: Prompt) -> Tokens:
        backend, n = self.pipeline.backend, self.request.sampling.n
        params, beams = prompt.params, self.request.beams
        if beams or n > 1 or len(self.prompts) > 1:
            params = msgspec.structs.replace(params, request_id=int(self.id[:15], 16))
        if beams:
            return BeamSearch(
                backend, prompt.tokens, params, n, beams, self._stop_ids, self._admission
            )
        return backend.generate(prompt.tokens, params, n, self._admission)

    def _choice(self, prompt: Prompt, index: int) -> Choice:
        return Choice(index, self.pipeline.tokenizer, prompt, self.request.sampling)


def _one_a_choice(outputs: list[Output]) -> Iterable[Output]:
    """Joins what has piled up, so that a gateway that falls behind does less for each token."""
    joined: dict[int, Output] = {}
    for output in outputs:
        if (first := joined.setdefault(output.choice, output)) is not output:
            first.tokens += output.tokens
            first.finish = output.finish
            if first.logprobs and output.logprobs:
                first.logprobs += output.logprobs
    return joined.values()


async def _merge(
    streams: list[AsyncGenerator[_Item, None]], sizes: list[int]
) -> AsyncGenerator[_Item, None]:
    """The items of all streams as they come. The first failure ends them all.

    `sizes` are the tokens that each stream hashes and sends when it starts.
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
        await asyncio.wait(pumps)
