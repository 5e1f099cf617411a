"""A field that would change the answer is refused by every route that does not read it."""

import functools

import msgspec
from msgspec import Struct, structs

from baton.services.gateway.bodies import Unsupported, refuse_unsupported
from baton.services.gateway.grammar.forms import ShapeFields
from baton.services.gateway.request import Json, Sampling

_DEFAULTS = structs.asdict(Sampling()) | structs.asdict(ShapeFields())
_CHANGING: Unsupported = {
    **{
        name: () if value is None else (value,)
        for name, value in msgspec.json.decode(msgspec.json.encode(_DEFAULTS)).items()
    },
    # Some routes read these.
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "length_penalty": (1,),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "max_output_tokens": (),
    "max_tokens": (),
    "parallel_tool_calls": (True,),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "stop_sequences": ([],),
    "tools": ([],),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
    # None reads these, which are from OpenAI, vLLM and other servers.
    "chat_template": (),
    "early_stopping": (False,),
    "ebnf": (),
    "grammar": (),
    "include_reasoning": (True,),
    "json_schema": (),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "prompt_embeds": (),
    "regex": (),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (),
    "vllm_xargs": ({},),
}


def refuse_unread(fields: Json, readers: tuple[type[Struct], ...]) -> None:
    """`readers` are all the structs that the route converts `fields` to."""
    refuse_unsupported(fields, _unread(readers))


@functools.cache
def _unread(readers: tuple[type[Struct], ...]) -> Unsupported:
    read = {name for reader in readers for name in reader.__struct_fields__}
    return {name: values for name, values in _CHANGING.items() if name not in read}
