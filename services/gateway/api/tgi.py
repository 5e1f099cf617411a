"""The routes of Text Generation Inference."""

from functools import partial
from itertools import pairwise

from fastapi import APIRouter, Request, Response
from msgspec import Struct, field, structs

import baton
from baton.proto.sampling import Logprob
from baton.services.gateway.api import events, schemas
from baton.services.gateway.api.openapi import gives, takes
from baton.services.gateway.api.streaming import Answer
from baton.services.gateway.api.structured_outputs import Format
from baton.services.gateway.api.unsupported import refuse_unread
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.bodies import convert, event, json_response, read_body
from baton.services.gateway.http.lazy_json import lazy_map
from baton.services.gateway.pipeline import Pipeline, Run
from baton.services.gateway.prompt.builder import MAX_REQUEST_CHOICES
from baton.services.gateway.request import (
    MAX_STOPS,
    Delta,
    Json,
    Mass,
    ModelDefaults,
    Penalty,
    Positive,
    PromptText,
    Sampling,
    Stops,
    TextRequest,
    TopCount,
)

# TGI does not read generation_config.json.
_NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "typical_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
_ERROR_TYPES = {429: "overloaded", 500: "generation", 503: "incomplete_generation"}


class Parameters(ModelDefaults, kw_only=True):
    adapter_id: str | None = None
    do_sample: bool | None = None
    seed: int | None = None
    frequency_penalty: Penalty | None = None
    max_new_tokens: Positive | None = None
    stop: Stops | None = None
    truncate: Positive | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: TopCount | None = None
    typical_p: Mass | None = None
    grammar: Format | None = None


class GenerateBody(Struct):
    inputs: PromptText
    parameters: Parameters = field(default_factory=Parameters)


class RootBody(GenerateBody):
    stream: bool = False


def tgi_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(tags=["TGI"])

    async def answer(request: Request, stream: bool | None) -> Response:
        """`stream` is None on the root route, where the body decides."""
        body, parsed = await read_body(request, partial(_parse, stream))
        run = await pipeline.prepare(parsed)
        return Answer(run, GenerateFormat(run, body, in_list=stream is None), stream=body.stream)

    @routes.post("/generate", **takes(GenerateBody, answer=schemas.Generated))
    async def generate(request: Request) -> Response:
        return await answer(request, False)

    @routes.post("/generate_stream", **takes(GenerateBody, answer=None, events=events.TGI))
    async def generate_stream(request: Request) -> Response:
        return await answer(request, True)

    @routes.post("/", **takes(RootBody, answer=list[schemas.Generated], events=events.TGI))
    async def generate_or_stream(request: Request) -> Response:
        return await answer(request, None)

    @routes.get("/info", **gives(schemas.Info))
    async def info() -> Response:
        length = pipeline.backend.limits().max_model_len
        return json_response(
            {
                "model_id": pipeline.model,
                "model_pipeline_tag": "text-generation",
                "max_input_tokens": length - 1,
                "max_total_tokens": length,
                "max_best_of": 1,
                "max_stop_sequences": MAX_STOPS,
                "max_client_batch_size": MAX_REQUEST_CHOICES,
                "router": "baton",
                "version": baton.__version__,
            }
        )

    return routes


def error_body(error: ApiError) -> Json:
    return {"error": error.message, "error_type": _ERROR_TYPES.get(error.status, "validation")}


def _parse(stream: bool | None, fields: Json) -> tuple[RootBody, TextRequest]:
    body = convert(fields, RootBody)
    fields.pop("options", None)  # of Hugging Face's hosted API, about its cache and its queue
    refuse_unread(fields, (RootBody,))
    refuse_unread(fields.get("parameters", {}), (Parameters,), "parameters.")
    if stream is not None:
        body.stream = stream
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = stream is None
    return body, _request(body, body.stream)


def _request(body: GenerateBody, stream: bool) -> TextRequest:
    asked = body.parameters
    given = structs.asdict(asked)
    chosen: Json = {k: usual if given[k] is None else given[k] for k, usual in _NEUTRAL.items()}
    # Decoding is greedy unless it is told to sample, or has a setting that only sampling uses.
    warped = any(
        chosen[name] != _NEUTRAL[name] for name in _NEUTRAL.keys() - {"repetition_penalty"}
    )
    if not (asked.do_sample or warped):
        chosen["temperature"] = 0.0
    sampling = Sampling(
        seed=asked.seed,
        frequency_penalty=asked.frequency_penalty or 0.0,
        stop=asked.stop or [],
        include_stop_str_in_output=True,
        truncate_prompt_tokens=asked.truncate,
        **chosen,
    )
    scored = stream or asked.details or asked.decoder_input_details
    return TextRequest(
        model=asked.adapter_id or "",
        model_field="parameters.adapter_id",
        prompts=[body.inputs],
        prompt_field="inputs",
        sampling=sampling,
        shape=asked.grammar.shape("parameters.grammar") if asked.grammar else None,
        max_tokens=asked.max_new_tokens,
        logprobs=(asked.top_n_tokens or 0) if scored else None,
        prompt_logprobs=0 if asked.decoder_input_details and not stream else None,
    )


class GenerateFormat:
    """A stream has an event for every token. Stop strings are kept, so no text is ever held."""

    def __init__(self, run: Run, body: GenerateBody, *, in_list: bool) -> None:
        self._run = run
        self._tokenizer = run.pipeline.tokenizer
        self._asked = body.parameters
        self._in_list = in_list
        self._texts = [body.inputs] if self._asked.return_full_text else []

    def whole(self, choices: list[Delta]) -> object:
        (delta,) = choices
        answer: Json = {"generated_text": "".join([*self._texts, delta.text])}
        if self._run.request.logprobs is not None:
            tokens = {"prefill": self._prefill(), "tokens": self._tokens(delta)}
            answer["details"] = self._details(delta) | tokens
            if self._asked.top_n_tokens:
                answer["details"]["top_tokens"] = lazy_map(self._top, delta.logprobs)
        return [answer] if self._in_list else answer

    def chunk(self, delta: Delta) -> bytes:
        self._texts.append(delta.text)
        each_token: list[Json] = [
            {"index": index, "token": token, "generated_text": None, "details": None}
            for index, token in enumerate(self._tokens(delta), delta.position + 1)
        ]
        if self._asked.top_n_tokens:
            for each, logprob in zip(each_token, delta.logprobs, strict=True):
                each["top_tokens"] = self._top(logprob)
        if delta.finish:
            if not each_token:  # a failover has ended it, and every event must have a token
                nothing = {"id": 0, "text": "", "logprob": 0.0, "special": True}
                each_token.append({"index": delta.position, "token": nothing, "details": None})
            each_token[-1]["generated_text"] = "".join(self._texts)
            if self._asked.details:
                length = {"input_length": self._run.prompt_tokens}
                each_token[-1]["details"] = self._details(delta) | length
        return b"".join(map(event, each_token))

    def end(self) -> bytes:
        return b""

    def failure(self, error: ApiError) -> bytes:
        return event(error_body(error))

    def _details(self, last: Delta) -> Json:
        params = self._run.prompts[0].params
        stopped = "stop_sequence" if last.stop_string else "eos_token"
        return {
            "finish_reason": stopped if last.finish == "stop" else "length",
            "generated_tokens": self._run.completion_tokens,
            "seed": params.seed % 2**64 if params.temperature else None,
        }

    def _prefill(self) -> list[Json]:
        if not self._asked.decoder_input_details:
            return []
        values = [None, *(logprob.value for logprob in self._run.prompt_logprobs[0])]
        return [
            {"id": token, "text": self._tokenizer.token_text(token), "logprob": value}
            for token, value in zip(self._run.prompts[0].tokens, values, strict=True)
        ]

    def _tokens(self, delta: Delta) -> list[Json]:
        starts = [offset - delta.offsets[0] for offset in delta.offsets]
        texts = [delta.text[start:end] for start, end in pairwise([*starts, len(delta.text)])]
        values = [logprob.value for logprob in delta.logprobs]
        return list(map(self._token, delta.tokens, values, texts))

    def _top(self, logprob: Logprob) -> list[Json]:
        return list(map(self._token, logprob.top_ids, logprob.top_values))

    def _token(self, token: int, value: float, text: str | None = None) -> Json:
        special = token in self._tokenizer.special_ids
        if special or text is None:
            text = self._tokenizer.token_text(token)
        return {"id": token, "text": text, "logprob": value, "special": special}
