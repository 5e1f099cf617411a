"""How a request's tokens are chosen, and the limits on that."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_TOKEN_IDS = 64
MAX_LOGIT_BIASES = 1024

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
_TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """With the tokens so far, this is all a worker needs to continue a request."""

    # Both count every output token of a choice, whichever worker made it.
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)]
    min_tokens: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    # A signed 64-bit number: take a larger client seed modulo 2**64.
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_k: Annotated[int, Meta(ge=0, lt=2**31)] = 0  # 0 keeps every token
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Annotated[
        dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=MAX_LOGIT_BIASES)
    ] = {}
    stop_token_ids: Annotated[tuple[TokenId, ...], Meta(max_length=MAX_STOP_TOKEN_IDS)] = ()
    ignore_eos: bool = False
    # None asks for nothing; N for the token's own log-probability and the N likeliest tokens.
    logprobs: _TopCount | None = None
    prompt_logprobs: _TopCount | None = None


class Logprob(Struct, frozen=True, array_like=True):
    """Finite log-probabilities at one position, from the logits as the model gave them."""

    value: float
    top_ids: list[int]  # likeliest first
    top_values: list[float]
