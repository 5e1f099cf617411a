"""The parts of a response that /v1/completions and /v1/chat/completions share."""

import base64
import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from baton.proto.sampling import Logprob
from baton.services.gateway.api.openai.fields import SharedFields
from baton.services.gateway.errors import ApiError
from baton.services.gateway.http.errors import error_body
from baton.services.gateway.http.lazy_json import LazyArray, lazy_map
from baton.services.gateway.http.responses import sse_event
from baton.services.gateway.request import Delta
from baton.services.gateway.run import Run
from baton.services.gateway.telemetry.records import RequestTrace

DONE = "[DONE]"  # the data of a stream's last event

_DONE_EVENT = f"data: {DONE}\n\n".encode()
_Choice = TypeVar("_Choice")


class PromptTokensDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | UnsetType = UNSET  # absent from running counts


class RankedToken(Struct):
    logprob: float
    rank: int | None
    decoded_token: str


# vLLM's form: for each token of the prompt, the candidates by token id. The first token has None.
PromptLogprobs = LazyArray[dict[int, RankedToken] | None]


class Envelope(Struct, Generic[_Choice]):
    """The fields that every response and every chunk has around its choices."""

    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str | None
    choices: LazyArray[_Choice]
    usage: Usage | UnsetType | None = UNSET
    trace: RequestTrace | UnsetType = UNSET


class OpenAIFormatter(ABC):
    """Adds the usage, the trace and the end of the stream to what a subclass makes of choices."""

    ID_PREFIX: str

    def __init__(self, run: Run, body: SharedFields) -> None:
        self._run = run
        self._body = body
        self._token_text: Callable[[int], str] = run.tokenizer.token_text
        if body.return_tokens_as_token_ids:
            self._token_text = "token_id:{}".format

    @cached_property
    def _id(self) -> str:  # read late, since a resumed run takes over its predecessor's
        return f"{self.ID_PREFIX}-{self._run.id}"

    @abstractmethod
    def _response(self, choices: list[Delta], usage: Usage) -> Envelope[Any]: ...

    @abstractmethod
    def _chunk(self, delta: Delta | None) -> Envelope[Any]:
        """The chunk for `delta`. For None, a chunk without choices."""

    def response(self, choices: list[Delta]) -> Envelope[Any]:
        response = self._response(choices, self._usage())
        response.trace = self._trace()
        return response

    def chunk(self, delta: Delta) -> bytes:
        chunk = self._chunk(delta)
        if self._body.stream_options.continuous_usage_stats:
            prompt = len(self._run.prompts[delta.choice // self._body.n].tokens)
            completion = delta.position + len(delta.tokens)
            chunk.usage = Usage(prompt, completion, prompt + completion)
        elif self._body.stream_options.include_usage:
            chunk.usage = None
        return sse_event(chunk)

    def end(self) -> bytes:
        if not (self._body.stream_options.include_usage or self._body.return_trace):
            return _DONE_EVENT
        chunk = self._chunk(None)
        chunk.usage, chunk.trace = self._usage(), self._trace()
        return sse_event(chunk) + _DONE_EVENT

    def error_event(self, error: ApiError) -> bytes:
        return sse_event(error_body(error)) + _DONE_EVENT

    def _metadata(self) -> tuple[int, str, str | None]:
        """An envelope's `created`, `model` and `system_fingerprint`."""
        return self._run.created, self._run.model, self._run.system_fingerprint

    def _trace(self) -> RequestTrace | UnsetType:
        return self._run.trace() if self._body.return_trace else UNSET

    def _usage(self) -> Usage:
        prompt, completion = self._run.prompt_tokens, self._run.completion_tokens
        details = PromptTokensDetails(self._run.cached_tokens)
        return Usage(prompt, completion, prompt + completion, details)

    def _prompt_details(
        self, number: int
    ) -> tuple[list[int] | UnsetType, PromptLogprobs | UnsetType]:
        """`prompt_token_ids` and `prompt_logprobs` of one prompt, each if it was asked for."""
        tokens = self._run.prompts[number].tokens
        token_ids = tokens if self._body.return_token_ids else UNSET
        if self._body.prompt_logprobs is None:
            return token_ids, UNSET
        logprobs = [None, *self._run.prompt_logprobs[number]]
        return token_ids, lazy_map(self._candidates, tokens, logprobs)

    def _routed_experts(self, delta: Delta) -> str | UnsetType:
        """`routed_experts` of a whole choice, if they were asked for."""
        if (
            earlier := self._run.prompt_experts.get(number := delta.choice // self._body.n)
        ) is None:
            return UNSET
        # The first token comes with the experts of the prompt's last one.
        skips_prompt = self._body.routed_experts_prompt_start == len(
            self._run.prompts[number].tokens
        )
        return _encode_routed_experts(earlier, (delta.experts or [])[skips_prompt:])

    def _candidates(self, token: int, logprob: Logprob | None) -> dict[int, RankedToken] | None:
        if logprob is None:
            return None
        row = {token: RankedToken(logprob.value, None, self._token_text(token))}
        for place, other in enumerate(logprob.top_ids[: self._body.prompt_logprobs]):
            row[other] = RankedToken(logprob.top_values[place], place + 1, self._token_text(other))
        return row


def lazy_choices(make: Callable[[Delta], _Choice], deltas: list[Delta]) -> LazyArray[_Choice]:
    """The response's choices. Several are made only as they are encoded: each may be megabytes."""
    return map(make, deltas) if len(deltas) > 1 else [make(deltas[0])]


def _encode_routed_experts(prompt: bytes, rows: list[bytes]) -> str:
    """vLLM's form: a `.npy` file in base64. It joins `Output.prompt_experts` and `experts`."""
    earlier = np.load(io.BytesIO(prompt))
    later = np.frombuffer(b"".join(rows), earlier.dtype).reshape(-1, *earlier.shape[1:])
    np.save(file := io.BytesIO(), np.concatenate((earlier, later)))
    return base64.b64encode(file.getvalue()).decode()
