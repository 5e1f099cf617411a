"""TGI's request bodies, and how they become a `TextRequest`."""

from msgspec import Struct, field, structs

from baton.services.gateway.api.structured_outputs import ResponseFormat
from baton.services.gateway.api.unsupported import refuse_unhandled
from baton.services.gateway.http.bodies import convert
from baton.services.gateway.request import (
    Json,
    Mass,
    ModelDefaults,
    Penalty,
    Positive,
    PromptText,
    Sampling,
    Stops,
    TextRequest,
    TopCount,
)

# TGI does not read generation_config.json.
_NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "typical_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}


class Parameters(ModelDefaults, kw_only=True):
    adapter_id: str | None = None
    do_sample: bool | None = None
    seed: int | None = None
    frequency_penalty: Penalty | None = None
    max_new_tokens: Positive | None = None
    stop: Stops | None = None
    truncate: Positive | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: TopCount | None = None
    typical_p: Mass | None = None
    grammar: ResponseFormat | None = None


class GenerateBody(Struct):
    inputs: PromptText
    parameters: Parameters = field(default_factory=Parameters)


class RootBody(GenerateBody):
    stream: bool = False


def parse_generate(stream: bool | None, fields: Json) -> tuple[RootBody, TextRequest]:
    """Checks a body. `stream` is None on the root route, where the body decides."""
    body = convert(fields, RootBody)
    fields.pop("options", None)  # of Hugging Face's hosted API, about its cache and its queue
    refuse_unhandled(fields, (RootBody,))
    refuse_unhandled(fields.get("parameters", {}), (Parameters,), "parameters.")
    if stream is not None:
        body.stream = stream
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = stream is None
    return body, _request(body, body.stream)


def _request(body: GenerateBody, stream: bool) -> TextRequest:
    asked = body.parameters
    given = structs.asdict(asked)
    chosen: Json = {k: usual if given[k] is None else given[k] for k, usual in _NEUTRAL.items()}
    # As in TGI, decoding is greedy unless `do_sample` or a setting that only sampling uses is
    # given.
    warped = any(
        chosen[name] != _NEUTRAL[name] for name in _NEUTRAL.keys() - {"repetition_penalty"}
    )
    if not (asked.do_sample or warped):
        chosen["temperature"] = 0.0
    sampling = Sampling(
        seed=asked.seed,
        frequency_penalty=asked.frequency_penalty or 0.0,
        stop=asked.stop or [],
        include_stop_str_in_output=True,
        truncate_prompt_tokens=asked.truncate,
        **chosen,
    )
    scored = stream or asked.details or asked.decoder_input_details
    return TextRequest(
        model=asked.adapter_id or "",
        model_field="parameters.adapter_id",
        prompts=[body.inputs],
        prompt_field="inputs",
        markdown_images=True,
        sampling=sampling,
        constraint=asked.grammar.constraint("parameters.grammar") if asked.grammar else None,
        max_tokens=asked.max_new_tokens,
        logprobs=(asked.top_n_tokens or 0) if scored else None,
        prompt_logprobs=0 if asked.decoder_input_details and not stream else None,
    )
