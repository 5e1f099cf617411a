"""vLLM's /inference/v1/generate, which takes token ids and gives token ids."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from msgspec import UNSET, Meta, Struct, UnsetType

from baton.proto.control import FinishReason
from baton.proto.sampling import Logprob
from baton.services.gateway.api.openai.completions import (
    CompletionBody,
    CompletionFormatter,
    parse_completion,
)
from baton.services.gateway.api.openai.formatter import PromptLogprobs, Usage, lazy_choices
from baton.services.gateway.api.schema_page import request_docs
from baton.services.gateway.api.streaming import GenerationResponse
from baton.services.gateway.api.structured_outputs import StructuredOutputFields
from baton.services.gateway.api.unsupported import refuse_unhandled, refuse_unsupported
from baton.services.gateway.http.bodies import convert, read_body
from baton.services.gateway.http.lazy_json import LazyArray, lazy_map
from baton.services.gateway.pipeline import Pipeline
from baton.services.gateway.request import Delta, Json, ServingOptions, TextRequest
from baton.services.gateway.run import Run

_UNSUPPORTED = {"stream": (False,), "output_mode": ("tokens",), "features": (), "content_parts": ()}
_UNSUPPORTED_SAMPLING = {"stream": (False,), "echo": (False,), "logprob_token_ids": ()}


class TokensBody(Struct, kw_only=True):
    token_ids: Annotated[list[int], Meta(min_length=1)]
    sampling_params: Json = {}  # the fields of a completion
    model: str = ""
    request_id: Annotated[str, Meta(max_length=200)] = ""
    return_token_ids: bool = False


class Candidate(Struct):
    token_id: int
    token: str  # `token_id:N`, which clients of vLLM before 0.32 read
    logprob: float
    rank: int | None


class Sampled(Candidate):
    top_logprobs: list[Candidate]  # itself, and then the likeliest others


class TokensLogprobs(Struct):
    content: LazyArray[Sampled]


class TokensChoice(Struct):
    index: int
    token_ids: list[int]
    logprobs: TokensLogprobs | None
    finish_reason: FinishReason | None
    routed_experts: str | UnsetType = UNSET


class TokensResponse(Struct):
    request_id: str
    created: int
    model: str
    system_fingerprint: str | None
    choices: LazyArray[TokensChoice]
    usage: Usage
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


def _parse(fields: Json) -> tuple[TokensBody, CompletionBody, TextRequest]:
    refuse_unsupported(fields, _UNSUPPORTED)
    body = convert(fields, TokensBody)
    sampling = {name: value for name, value in body.sampling_params.items() if value is not None}
    refuse_unsupported(sampling, _UNSUPPORTED_SAMPLING, "sampling_params.")
    refuse_unhandled(sampling, (CompletionBody, StructuredOutputFields), "sampling_params.")
    own = {"prompt": body.token_ids, "model": body.model, "return_token_ids": body.return_token_ids}
    completion, request = parse_completion(sampling | own)
    request.prompt_field, request.default_max_tokens = "token_ids", None
    request.serving = convert(fields, ServingOptions)
    return body, completion, request


class _Formatter(CompletionFormatter):
    def __init__(self, run: Run, body: CompletionBody, request_id: str) -> None:
        super().__init__(run, body)
        self._request_id = request_id or run.id

    def response(self, choices: list[Delta]) -> TokensResponse:  # type: ignore[override]
        made, usage = lazy_choices(self._tokens, choices), self._usage()
        prompt = self._prompt_details(0)
        return TokensResponse(self._request_id, *self._metadata(), made, usage, *prompt)

    def _tokens(self, delta: Delta) -> TokensChoice:
        logprobs = None
        if self._run.request.logprobs is not None:
            logprobs = TokensLogprobs(lazy_map(_sampled, delta.tokens, delta.logprobs))
        experts = self._routed_experts(delta)
        return TokensChoice(delta.choice, delta.tokens, logprobs, delta.finish, experts)


def _sampled(token: int, logprob: Logprob) -> Sampled:
    top = {token: Candidate(token, f"token_id:{token}", logprob.value, None)}
    for rank, (other, value) in enumerate(zip(logprob.top_ids, logprob.top_values, strict=True), 1):
        top[other] = Candidate(other, f"token_id:{other}", value, rank)
    return Sampled(token, top[token].token, logprob.value, top[token].rank, list(top.values()))


def token_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(tags=["Training"])
    docs = request_docs((TokensBody, ServingOptions), answer=TokensResponse)

    @routes.post("/inference/v1/generate", **docs)
    async def generate_tokens(request: Request) -> Response:
        body, completion, parsed = await read_body(request, _parse)
        run = await pipeline.prepare(parsed)
        return GenerationResponse(run, _Formatter(run, completion, body.request_id), stream=False)

    return routes
