"""The request fields that OpenAI's routes share."""

from functools import partial
from typing import Annotated, cast

from msgspec import Meta, Struct

from baton.services.gateway.api.structured_outputs import StructuredOutputFields
from baton.services.gateway.errors import bad_field
from baton.services.gateway.http.bodies import convert
from baton.services.gateway.request import (
    MARK_SECONDS,
    BeamSearchParams,
    Json,
    PromptSource,
    PromptText,
    RolloutOptions,
    Sampling,
    ServingOptions,
    TopCount,
)

Prompts = PromptText | list[PromptText | int | list[int]]


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SharedFields(Sampling, kw_only=True):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_routed_experts: bool | None = None
    routed_experts_prompt_start: Annotated[int, Meta(ge=0)] = 0
    return_trace: bool = False
    prompt_cache_key: str = ""  # any value marks the conversation, which is found by its tokens
    echo: bool = False
    best_of: int = 1
    use_beam_search: bool = False
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0

    def __post_init__(self) -> None:
        if not self.use_beam_search and self.best_of not in (1, self.n):
            raise bad_field("best_of", "must be 1 or `n`, except with `use_beam_search`")
        if not self.use_beam_search and self.length_penalty != 1:
            raise bad_field("length_penalty", "needs `use_beam_search`")
        for other in filter(partial(getattr, self), ("stream", "use_beam_search")):
            if self.return_routed_experts:
                raise bad_field("return_routed_experts", f"does not go with `{other}`")
            self.return_routed_experts = False


def shared_options(fields: Json, body: SharedFields) -> Json:
    """The arguments of `TextRequest` that completions and chats fill in the same way."""
    beams = BeamSearchParams(max(body.n, body.best_of), body.length_penalty)
    rollout = RolloutOptions(body.return_routed_experts, body.routed_experts_prompt_start)
    return {
        "model": body.model,
        "sampling": body,
        "serving": convert(fields, ServingOptions),
        "cache_seconds": MARK_SECONDS if body.prompt_cache_key else 0,
        "constraint": convert(fields, StructuredOutputFields).constraint(),
        "beams": beams if body.use_beam_search else None,
        "rollout": None if body.use_beam_search else rollout,
    }


def read_prompts(name: str, given: Prompts) -> list[PromptSource]:
    """Splits the field `name` into prompts: it holds a text, token ids, or a list of either."""
    if isinstance(given, str):
        return [given]
    kinds = set(map(type, given))
    if len(kinds) > 1:
        raise bad_field(name, "must not mix strings, token ids and lists of token ids")
    if kinds <= {int}:
        return [cast(list[int], given)]
    return cast(list[PromptSource], given)
