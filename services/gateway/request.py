"""The one request that every protocol is translated to, and the events that answer it."""

from typing import Annotated

from msgspec import Meta, Struct

from baton.proto.control import FinishReason
from baton.proto.sampling import (
    MAX_CHOICES,
    MAX_LOGIT_BIASES,
    MAX_STOP_TOKEN_IDS,
    Logprob,
    TokenId,
)
from baton.services.gateway.tokenizer import Message

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]


class ModelDefaults(Struct, kw_only=True):
    """The sampling fields for which a checkpoint may have its own default."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None


class Sampling(ModelDefaults, kw_only=True):
    """Sampling as a client may ask for it. Converting to this type checks the ranges."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    seed: int | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Annotated[dict[TokenId, _Bias], Meta(max_length=MAX_LOGIT_BIASES)] = {}
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[tuple[TokenId, ...], Meta(max_length=MAX_STOP_TOKEN_IDS)] = ()
    ignore_eos: bool = False


class Chat(Struct):
    messages: list[Message]


PromptSource = str | list[int] | Chat


class TextRequest(Struct, kw_only=True):
    prompts: list[PromptSource]
    sampling: Sampling
    # 0 only scores the prompts. None takes `default_max_tokens`, as far as the context has room.
    max_tokens: int | None = None
    default_max_tokens: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    echo: bool = False


class Delta(Struct):
    """What one choice has gained. Prompt p has the choices from p * n to p * n + n - 1."""

    choice: int
    position: int  # how many tokens came before these
    text: str
    tokens: list[int]
    offsets: list[int]  # where each token starts in the choice's text
    logprobs: list[Logprob]  # one for each token, if they were asked for
    finish: FinishReason | None = None


def join_deltas(deltas: list[Delta]) -> Delta:
    """All of one choice's deltas, as one."""
    return Delta(
        deltas[0].choice,
        deltas[0].position,
        "".join(delta.text for delta in deltas),
        [token for delta in deltas for token in delta.tokens],
        [offset for delta in deltas for offset in delta.offsets],
        [logprob for delta in deltas for logprob in delta.logprobs],
        deltas[-1].finish,
    )
