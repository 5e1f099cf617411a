"""The request fields that completions and chats share."""

from msgspec import Struct

from baton.services.gateway.bodies import Unsupported
from baton.services.gateway.errors import bad_field
from baton.services.gateway.request import Sampling, TopCount

# From OpenAI, vLLM and other servers.
UNSUPPORTED: Unsupported = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "cache_salt": (),
    "ebnf": (),
    "grammar": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "prompt_embeds": (),
    "regex": (),
    "response_format": ({"type": "text"},),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "structured_outputs": (),
    "suffix": ("",),
    "thinking_token_budget": (),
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
    echo: bool = False
    best_of: int = 1

    def __post_init__(self) -> None:
        if self.best_of not in (1, self.n):
            raise bad_field("best_of", "is not supported, except as 1 or `n`")
