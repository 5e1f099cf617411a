"""The parts of an answer that completions and chats share."""

import time
from abc import ABC, abstractmethod
from itertools import chain

from baton.proto.sampling import Logprob
from baton.services.gateway.api.openai.fields import SharedFields
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.bodies import event
from baton.services.gateway.http.lazy_json import lazy_map
from baton.services.gateway.pipeline import Run
from baton.services.gateway.request import Delta, Json

_DONE = b"data: [DONE]\n\n"
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


class OpenAIFormat(ABC):
    """A whole answer and a chunk are worded by the same code, from deltas."""

    ID_PREFIX: str
    WHOLE_OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, run: Run, body: SharedFields) -> None:
        self._run = run
        self._body = body
        self._token_text = run.pipeline.tokenizer.token_text
        self._head = {
            "id": f"{self.ID_PREFIX}-{run.id}",
            "object": self.CHUNK_OBJECT if body.stream else self.WHOLE_OBJECT,
            "created": int(time.time()),
            "model": run.model,
        }

    @abstractmethod
    def _add_choice(self, answer: Json, delta: Delta) -> None: ...

    def whole(self, choices: list[Delta]) -> Json:
        answer = {**self._start(), "usage": self._usage(), **self._trace()}
        if choices:  # only the first adds anything but itself to the answer
            self._add_choice(answer, choices[0])
        if len(choices) > 1:
            answer["choices"] = chain(answer["choices"], map(self._choice, choices[1:]))
        return answer

    def _choice(self, delta: Delta) -> object:
        answer: Json = {"choices": []}
        self._add_choice(answer, delta)
        return answer["choices"][0]

    def chunk(self, delta: Delta) -> bytes:
        answer = self._start()
        self._add_choice(answer, delta)
        if self._body.stream_options.continuous_usage_stats:
            prompt = self._run.prompts[delta.choice // self._body.n]
            answer["usage"] = _counts(len(prompt.tokens), delta.position + len(delta.tokens))
        elif self._body.stream_options.include_usage:
            answer["usage"] = None
        return event(answer)

    def end(self) -> bytes:
        if not (self._body.stream_options.include_usage or self._body.return_trace):
            return _DONE
        return event(self.whole([])) + _DONE

    def failure(self, error: ApiError) -> bytes:
        return event(error_body(error)) + _DONE

    def _start(self) -> Json:
        return {**self._head, "system_fingerprint": self._run.system_fingerprint, "choices": []}

    def _trace(self) -> Json:
        return {"trace": self._run.summary()} if self._body.return_trace else {}

    def _usage(self) -> Json:
        run = self._run
        details = {"prompt_tokens_details": {"cached_tokens": run.cached_tokens}}
        return _counts(run.prompt_tokens, run.completion_tokens) | details

    def _prompt_fields(self, number: int) -> Json:
        """What was asked for about a prompt, in vLLM's form."""
        fields: Json = {}
        tokens = self._run.prompts[number].tokens
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = tokens
        if self._body.prompt_logprobs is not None:
            logprobs = [None, *self._run.prompt_logprobs[number]]
            fields["prompt_logprobs"] = lazy_map(self._prompt_row, tokens, logprobs)
        return fields

    def _prompt_row(self, token: int, logprob: Logprob | None) -> dict[int, Json] | None:
        if logprob is None:
            return None
        row = {token: self._ranked(token, logprob.value, None)}
        for place, other in enumerate(logprob.top_ids[: self._body.prompt_logprobs]):
            row[other] = self._ranked(other, logprob.top_values[place], place + 1)
        return row

    def _ranked(self, token: int, value: float, rank: int | None) -> Json:
        return {"logprob": value, "rank": rank, "decoded_token": self._token_text(token)}


def _counts(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
