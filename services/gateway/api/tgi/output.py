"""TGI's responses, stream events and errors."""

from itertools import pairwise
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from baton.proto.sampling import Logprob
from baton.services.gateway.api.tgi.request import GenerateBody
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.lazy_json import LazyArray, lazy_map
from baton.services.gateway.http.responses import sse_event
from baton.services.gateway.request import Delta
from baton.services.gateway.run import Run

_ERROR_TYPES = {429: "overloaded", 500: "generation", 503: "incomplete_generation"}

FinishReason = Literal["length", "eos_token", "stop_sequence"]


class Token(Struct):
    id: int
    text: str
    logprob: float | None  # None for a prompt's first token
    special: bool | UnsetType = UNSET  # not given for the prompt's tokens


class Summary(Struct):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None


class Details(Summary):
    prefill: list[Token]
    tokens: list[Token]
    top_tokens: LazyArray[list[Token]] | UnsetType = UNSET


class Generated(Struct):
    generated_text: str
    details: Details | UnsetType = UNSET


class StreamDetails(Summary):
    input_length: int


class TokenEvent(Struct):
    """One token of a stream. Only the last event has the text and the details."""

    index: int
    token: Token
    generated_text: str | None = None
    details: StreamDetails | None = None
    top_tokens: list[Token] | UnsetType = UNSET


class Info(Struct):
    model_id: str
    model_sha: str | None  # the commit on the hub, or the revision on ModelScope
    model_pipeline_tag: str
    max_concurrent_requests: int
    max_input_tokens: int
    max_total_tokens: int
    max_best_of: int
    max_stop_sequences: int
    max_client_batch_size: int
    validation_workers: int
    router: str
    version: str
    sha: None = None  # TGI's commit and image, which a build of Baton does not record
    docker_label: None = None


class ErrorResponse(Struct):
    error: str
    error_type: str


EVENTS = (TokenEvent, ErrorResponse)


def error_body(error: ApiError) -> ErrorResponse:
    return ErrorResponse(error.message, _ERROR_TYPES.get(error.status, "validation"))


class GenerateFormatter:
    """Streams an event for every token. TGI keeps stop strings, so no text is ever held back."""

    def __init__(self, run: Run, body: GenerateBody, *, in_list: bool) -> None:
        self._run = run
        self._tokenizer = run.tokenizer
        self._parameters = body.parameters
        self._in_list = in_list  # the root route wraps its response in a list
        self._texts = [body.inputs] if self._parameters.return_full_text else []

    def response(self, choices: list[Delta]) -> Generated | list[Generated]:
        (delta,) = choices
        generated = Generated("".join([*self._texts, delta.text]))
        if self._run.request.logprobs is not None:
            generated.details = Details(*self._summary(delta), self._prefill(), self._tokens(delta))
            if self._parameters.top_n_tokens:
                generated.details.top_tokens = lazy_map(self._top_tokens, delta.logprobs)
        return [generated] if self._in_list else generated

    def chunk(self, delta: Delta) -> bytes:
        self._texts.append(delta.text)
        numbered = enumerate(self._tokens(delta), delta.position + 1)
        events = [TokenEvent(index, token) for index, token in numbered]
        if self._parameters.top_n_tokens:
            for event, logprob in zip(events, delta.logprobs, strict=True):
                event.top_tokens = self._top_tokens(logprob)
        if delta.finish:
            if not events:  # a failover can end a choice without a token, but each event needs one
                events.append(TokenEvent(delta.position, Token(0, "", 0.0, special=True)))
            events[-1].generated_text = "".join(self._texts)
            if self._parameters.details:
                events[-1].details = StreamDetails(*self._summary(delta), self._run.prompt_tokens)
        return b"".join(map(sse_event, events))

    def end(self) -> bytes:
        return b""

    def error_event(self, error: ApiError) -> bytes:
        return sse_event(error_body(error))

    def _summary(self, last: Delta) -> tuple[FinishReason, int, int | None]:
        """The fields of a `Summary`."""
        params = self._run.prompts[0].params
        stopped: FinishReason = "stop_sequence" if last.stop_string else "eos_token"
        seed = params.seed % 2**64 if params.temperature else None
        return stopped if last.finish == "stop" else "length", self._run.completion_tokens, seed

    def _prefill(self) -> list[Token]:
        if not self._parameters.decoder_input_details:
            return []
        values = [None, *(logprob.value for logprob in self._run.prompt_logprobs[0])]
        return [
            Token(token, self._tokenizer.token_text(token), value)
            for token, value in zip(self._run.prompts[0].tokens, values, strict=True)
        ]

    def _tokens(self, delta: Delta) -> list[Token]:
        starts = [offset - delta.offsets[0] for offset in delta.offsets]
        texts = [delta.text[start:end] for start, end in pairwise([*starts, len(delta.text)])]
        values = [logprob.value for logprob in delta.logprobs]
        return list(map(self._token, delta.tokens, values, texts))

    def _top_tokens(self, logprob: Logprob) -> list[Token]:
        return list(map(self._token, logprob.top_ids, logprob.top_values))

    def _token(self, token: int, value: float, text: str | None = None) -> Token:
        special = token in self._tokenizer.special_ids
        if special or text is None:
            text = self._tokenizer.token_text(token)
        return Token(token, text, value, special)
