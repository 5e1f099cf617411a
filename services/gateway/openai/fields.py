"""The request fields that completions and chats share."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from baton.proto.sampling import MAX_LOGPROBS
from baton.services.gateway.errors import bad_field
from baton.services.gateway.request import Sampling

TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
# For each field, the values that ask for nothing and so are accepted.
Unsupported = Mapping[str, tuple[object, ...]]

# Fields of OpenAI, vLLM and other servers that would change the answer if they were honoured.
UNSUPPORTED: Unsupported = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "cache_salt": (),
    "ebnf": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "prompt_embeds": (),
    "regex": (),
    "response_format": ({"type": "text"},),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
}


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SharedFields(Sampling, kw_only=True):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False


def refuse_unsupported(fields: dict[str, Any], unsupported: Unsupported) -> None:
    for name, value in fields.items():
        if name in unsupported and value not in unsupported[name]:
            raise bad_field(name, "is not supported")
    if fields.get("best_of", 1) not in (1, fields.get("n")):
        raise bad_field("best_of", "is not supported")
