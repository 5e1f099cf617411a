"""The body, the response and the stream chunks of /v1/completions."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from baton.proto.sampling import Logprob
from baton.services.gateway.api.openai.fields import (
    Prompts,
    SharedFields,
    read_prompts,
    shared_options,
)
from baton.services.gateway.api.openai.formatter import (
    DONE,
    Envelope,
    OpenAIFormatter,
    PromptLogprobs,
    Usage,
    lazy_choices,
)
from baton.services.gateway.errors import bad_field
from baton.services.gateway.http.bodies import MAX_BODY_BYTES, convert
from baton.services.gateway.http.errors import ErrorResponse
from baton.services.gateway.http.lazy_json import LazyArray, lazy_map
from baton.services.gateway.request import (
    Delta,
    Infill,
    Json,
    Positive,
    PromptSource,
    TextRequest,
    TopCount,
)

DEFAULT_MAX_TOKENS = 16


class CompletionBody(SharedFields, kw_only=True):
    prompt: Prompts
    suffix: str = ""
    max_completion_tokens: Positive | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    logprobs: TopCount | None = None


def parse_completion(fields: Json) -> tuple[CompletionBody, TextRequest]:
    body = convert(fields, CompletionBody)
    max_tokens = body.max_completion_tokens or body.max_tokens
    if max_tokens == 0 and not body.echo:
        raise bad_field("max_tokens", "may be 0 only with `echo`")
    prompts = read_prompts("prompt", body.prompt)
    top_counts = (body.prompt_logprobs, body.logprobs if body.echo else None)
    return body, TextRequest(
        prompts=_with_suffix(prompts, body) if body.suffix else prompts,
        max_tokens=max_tokens,
        default_max_tokens=DEFAULT_MAX_TOKENS,
        logprobs=body.logprobs,
        prompt_logprobs=max((count for count in top_counts if count is not None), default=None),
        echo=body.echo,
        **shared_options(fields, body),
    )


def _with_suffix(prompts: list[PromptSource], body: CompletionBody) -> list[PromptSource]:
    for other in ("echo", "truncate_prompt_tokens"):
        if getattr(body, other):
            raise bad_field("suffix", f"does not go with `{other}`")
    if len(prompts) * len(body.suffix) > MAX_BODY_BYTES:
        problem = f"its length times the number of prompts may be {MAX_BODY_BYTES} at most"
        raise bad_field("suffix", problem)
    if not isinstance(prompts[0], str):
        raise bad_field("suffix", "needs a `prompt` that is text")
    return [Infill(str(prompt), body.suffix) for prompt in prompts]


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: LazyArray[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length", "abort"] | None  # None until a stream's last chunk
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    routed_experts: str | UnsetType = UNSET


class CompletionChunk(Envelope[CompletionChoice]):
    object: Literal["text_completion"]


class Completion(CompletionChunk):
    usage: Usage


COMPLETION_EVENTS = (CompletionChunk, ErrorResponse, DONE)


class CompletionFormatter(OpenAIFormatter):
    ID_PREFIX = "cmpl"

    def _response(self, choices: list[Delta], usage: Usage) -> Completion:
        made = lazy_choices(self._choice, choices)
        return Completion(self._id, "text_completion", *self._metadata(), made, usage)

    def _chunk(self, delta: Delta | None) -> CompletionChunk:
        choices = [self._choice(delta)] if delta else []
        return CompletionChunk(self._id, "text_completion", *self._metadata(), choices)

    def _choice(self, delta: Delta) -> CompletionChoice:
        number = delta.choice // self._body.n
        logprobs = None if self._run.request.logprobs is None else self._logprobs(delta, number)
        choice = CompletionChoice(delta.choice, delta.text, logprobs, delta.finish)
        if self._body.return_token_ids:
            choice.token_ids = delta.tokens
        if delta.position == 0:
            choice.text = self._run.prompts[number].text + delta.text
            choice.prompt_token_ids, choice.prompt_logprobs = self._prompt_details(number)
            choice.routed_experts = self._routed_experts(delta)
        return choice

    def _logprobs(self, delta: Delta, number: int) -> CompletionLogprobs:
        prompt = self._run.prompts[number]
        tokens = delta.tokens
        logprobs: list[Logprob | None] = [*delta.logprobs]
        offsets = [len(prompt.text) + offset for offset in delta.offsets]
        if self._run.request.echo and delta.position == 0:
            tokens = prompt.tokens + tokens
            logprobs = [None, *self._run.prompt_logprobs[number], *logprobs]
            offsets = prompt.offsets + offsets
        return CompletionLogprobs(
            tokens=[self._token_text(token) for token in tokens],
            token_logprobs=[None if logprob is None else logprob.value for logprob in logprobs],
            top_logprobs=lazy_map(self._top, tokens, logprobs),
            text_offset=offsets,
        )

    def _top(self, token: int, logprob: Logprob | None) -> dict[str, float] | None:
        """One position's `top_logprobs`: the likeliest tokens and the chosen one, by their text."""
        if logprob is None:
            return None
        count = self._run.request.logprobs
        values = dict(zip(logprob.top_ids[:count], logprob.top_values, strict=False))
        values.setdefault(token, logprob.value)
        # Two tokens can have the same bytes, as SentencePiece's "A" and <0x41> do. The chosen one
        # keeps its name, by which clients look it up.
        owners = {self._token_text(token): token}
        top: dict[str, float] = {}
        for other, value in values.items():
            name = self._token_text(other)
            top[name if owners.setdefault(name, other) == other else f"token_id:{other}"] = value
        return top
