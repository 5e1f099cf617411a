"""Refuses request fields that a route does not support, where ignoring them would mislead."""

import functools
import json
from collections.abc import Mapping

import msgspec
from msgspec import Struct, structs

from baton.services.gateway.api.structured_outputs import StructuredOutputFields
from baton.services.gateway.errors import bad_field
from baton.services.gateway.request import Json, Sampling

# Fields that would change the output if they were honoured. Each maps to its neutral values, which
# are accepted.
Unsupported = Mapping[str, tuple[object, ...]]

_DEFAULTS = structs.asdict(Sampling()) | structs.asdict(StructuredOutputFields())
_CHANGING: Unsupported = {
    **{
        name: () if value is None else (value,)
        for name, value in msgspec.json.decode(msgspec.json.encode(_DEFAULTS)).items()
    },
    # Fields that only some routes handle.
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "instructions": ("",),
    "length_penalty": (1,),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "max_output_tokens": (),
    "max_tokens": (),
    "parallel_tool_calls": (True,),
    "prompt_logprobs": (),
    "reasoning": ({},),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "return_routed_experts": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "routed_experts_prompt_start": (0,),
    "stop_sequences": ([],),
    "system": ("",),
    "thinking": (),
    "tools": ([],),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
    # Fields of OpenAI, vLLM and other servers that no route handles.
    "chat_template": (),
    "custom_logit_processor": (),
    "custom_params": ({},),
    "do_sample": (True,),
    "early_stopping": (False,),
    "ebnf": (),
    "enable_thinking": (),
    "grammar": (),
    "include_reasoning": (True,),
    "json_schema": (),
    "lora": ([],),
    "lora_path": (),
    "lora_request": (),
    "max_new_tokens": (),
    "min_length": (0,),
    "min_new_tokens": (0,),
    "n_predict": (-1,),
    "no_repeat_ngram_size": (0,),
    "no_stop_trim": (False,),
    "num_beams": (1,),
    "num_predict": (-1,),
    "num_return_sequences": (1,),
    "options": ({},),
    "prompt_embeds": (),
    "regex": (),
    "sampling_params": ({},),
    "sampling_seed": (),
    "spaces_between_special_tokens": (True,),
    "stop_regex": ([],),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (),
    "vllm_xargs": ({},),
    # The samplers of llama.cpp, KoboldCpp, Aphrodite, TabbyAPI and text-generation-webui. Their
    # settings, such as `mirostat_tau` and `dry_base`, do nothing without one of these.
    "ban_eos_token": (False,),
    "banned_strings": ([],),
    "custom_token_bans": ("", []),
    "dry_multiplier": (0,),
    "dynamic_temperature": (False,),
    "dynatemp_range": (0,),
    "encoder_repetition_penalty": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "grammar_string": ("",),
    "guidance_scale": (1,),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "negative_prompt": ("",),
    "nsigma": (0,),
    "penalty_alpha": (0,),
    "rep_pen": (1,),
    "repeat_penalty": (1,),
    "repetition_penalty_range": (0,),
    "sequence_bias": ([], {}),
    "skew": (0,),
    "smoothing_factor": (0,),
    "stopping_strings": ([],),
    "tfs": (1,),
    "tfs_z": (1,),
    "token_healing": (False,),
    "top_a": (0,),
    "top_h": (),
    "top_n_sigma": (0, -1),
    "typical": (1,),
    "watermark": (False,),
    "xtc_probability": (0,),
}


def refuse_unsupported(fields: Json, unsupported: Unsupported, prefix: str = "") -> None:
    """Raises a 400 if a field of `unsupported` has a value that is not neutral."""
    for name, value in fields.items():
        if name in unsupported and value not in (None, *unsupported[name]):
            allowed = " or ".join(map(json.dumps, unsupported[name]))
            raise bad_field(
                prefix + name, "is not supported" + (allowed and f", except as {allowed}")
            )


def refuse_unhandled(fields: Json, readers: tuple[type[Struct], ...], prefix: str = "") -> None:
    """Raises a 400 for a known field that changes the output but is in none of `readers`."""
    refuse_unsupported(fields, _unhandled(readers), prefix)


@functools.cache
def _unhandled(readers: tuple[type[Struct], ...]) -> Unsupported:
    read = {name for reader in readers for name in reader.__struct_fields__}
    return {name: values for name, values in _CHANGING.items() if name not in read}
