"""The request fields that the pooling routes share."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from baton.proto.sampling import Task
from baton.services.gateway.api.messages import MESSAGES_LIMIT
from baton.services.gateway.api.openai.fields import Prompts, read_prompts
from baton.services.gateway.api.unsupported import Unsupported, refuse_unsupported
from baton.services.gateway.errors import bad_field
from baton.services.gateway.http.bodies import convert
from baton.services.gateway.request import (
    Chat,
    Json,
    PoolingOptions,
    PromptSource,
    Sampling,
    ServingOptions,
    TextRequest,
)

MAX_INPUTS = 2048  # as at OpenAI

_UNSUPPORTED: Unsupported = {
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "rank_fields": (["text"],),
    "stream": (False,),
}
_RESOLVED = {"task", "queries"}  # the options that are not just a field of the body


class _TextPart(Struct):
    type: Literal["text"]
    text: str


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_TextPart]

    def as_json(self) -> Json:
        parts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        return {"role": self.role, "content": "\n".join(parts)}


class SharedFields(Struct, kw_only=True):
    model: str = ""
    # Scales an embedding to length 1, or turns logits into probabilities. By default, that is
    # done if the checkpoint asks for it.
    use_activation: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    chat_template_kwargs: Json = {}


class InputFields(SharedFields, kw_only=True):
    """A request with `input`, or with one chat."""

    input: Prompts | None = None
    messages: Annotated[list[_Message], MESSAGES_LIMIT] | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    prompt_name: str | None = None


def input_request(fields: Json, body: InputFields, task: Task | None) -> TextRequest:
    if body.messages is None:
        if body.input is None:
            raise bad_field("input", "is required")
        return pooling_request(fields, body, "input", read_prompts("input", body.input), task)
    if body.input is not None:
        raise bad_field("messages", "does not go with `input`")
    if body.add_generation_prompt and body.continue_final_message:
        raise bad_field("continue_final_message", "does not go with `add_generation_prompt`")
    chat = Chat(
        messages=[message.as_json() for message in body.messages],
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        variables=body.chat_template_kwargs,
    )
    return pooling_request(fields, body, "messages", [chat], task)


def pooling_request(
    fields: Json, body: SharedFields, name: str, sources: list[PromptSource], task: Task | None
) -> TextRequest:
    """The request for `sources`, which the field `name` holds."""
    refuse_unsupported(fields, _UNSUPPORTED)
    if len(sources) > MAX_INPUTS:
        raise bad_field(name, f"may have {MAX_INPUTS} items at most")
    given, wanted = structs.asdict(body), set(PoolingOptions.__struct_fields__) - _RESOLVED
    options = {option: given[option] for option in wanted & given.keys()}
    return TextRequest(
        model=body.model,
        prompts=sources,
        prompt_field=name,
        sampling=Sampling(),
        serving=convert(fields, ServingOptions),
        max_tokens=0,
        pooling=PoolingOptions(task=task, queries=[], **options),
    )
