"""The tokenizer's own routes, in vLLM's form and in TGI's."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct
from tokenizers import Encoding

from baton.proto.sampling import TokenId
from baton.services.gateway.api import schemas
from baton.services.gateway.api.openai.chat import ChatFields, read_chat
from baton.services.gateway.api.openapi import gives, takes
from baton.services.gateway.errors import bad_field
from baton.services.gateway.http.bodies import (
    MAX_BODY_BYTES,
    convert,
    json_response,
    long_json_response,
    read_body,
)
from baton.services.gateway.offload import offload
from baton.services.gateway.pipeline import MAX_TOKENIZED_TOKENS, Pipeline
from baton.services.gateway.prompt.control_tokens import SplicedEncoding
from baton.services.gateway.request import Chat, Json

_Encoding = Encoding | SplicedEncoding


class Text(Struct):
    prompt: str


class TgiText(Struct):
    inputs: str


class Options(Struct):
    model: str = ""
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Tokens(Struct):
    tokens: Annotated[list[TokenId], Meta(max_length=MAX_TOKENIZED_TOKENS)]
    model: str = ""


class _Asked(NamedTuple):
    field: str
    source: str | Chat
    options: Options
    spans: bool  # True if the answer is to be in TGI's form


def tokenizer_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(tags=["Tokenizer"])
    tokenizer = pipeline.tokenizer

    def parse(fields: Json) -> _Asked:
        options = convert(fields, Options)
        pipeline.adapter_for(options.model)
        if "messages" in fields:
            return _Asked("messages", read_chat(fields), options, "inputs" in fields)
        if "inputs" in fields:
            return _Asked("inputs", convert(fields, TgiText).inputs, options, True)
        return _Asked("prompt", convert(fields, Text).prompt, options, False)

    async def encode(asked: _Asked) -> tuple[str, _Encoding]:
        return await pipeline.tokenize(asked.field, asked.source, asked.options.add_special_tokens)

    def parse_tokens(fields: Json) -> list[int]:
        body = convert(fields, Tokens)
        pipeline.adapter_for(body.model)
        characters = 0
        for token, count in Counter(body.tokens).items():
            if (piece := tokenizer.backend.id_to_token(token)) is None:
                raise bad_field("tokens", f"the tokenizer has no token {token}")
            characters += count * len(piece)
        if characters > MAX_BODY_BYTES:  # one token may be hundreds of spaces
            raise bad_field("tokens", f"their text may have {MAX_BODY_BYTES} bytes at most")
        return body.tokens

    @routes.post(
        "/tokenize",
        **takes(
            (Text, Options),
            (ChatFields, Options),
            TgiText,
            answer=schemas.Tokenized | list[schemas.Span],
        ),
    )
    async def tokenize(request: Request) -> Response:
        asked = await read_body(request, parse)
        text, encoding = await encode(asked)
        if asked.spans:
            return long_json_response(_spans(text, encoding))
        return json_response(
            {
                "count": len(encoding),
                "max_model_len": pipeline.max_model_len,
                "tokens": encoding.ids,
                "token_strs": encoding.tokens if asked.options.return_token_strs else None,
            }
        )

    @routes.post("/chat_tokenize", **takes((ChatFields, Options), answer=schemas.TokenizedChat))
    async def chat_tokenize(request: Request) -> Response:
        asked = await read_body(request, lambda fields: parse({"messages": []} | fields))
        text, encoding = await encode(asked)
        return long_json_response(
            {"tokenize_response": _spans(text, encoding), "templated_text": text}
        )

    @routes.post("/detokenize", **takes(Tokens, answer=schemas.Detokenized))
    async def detokenize(request: Request) -> Response:
        tokens = await read_body(request, parse_tokens)
        # Only the batch methods release the GIL.
        (text,) = await offload(
            lambda: tokenizer.backend.decode_batch([tokens], False), len(tokens)
        )
        return json_response({"prompt": text})

    @routes.get("/tokenizer_info", **gives(schemas.TokenizerInfo))
    async def tokenizer_info() -> Response:
        kind = {"tokenizer_class": type(tokenizer.pretrained).__name__}
        template = {"chat_template": pipeline.template.source or None}
        special = {"eos_token": None, **tokenizer.pretrained.special_tokens_map}
        return json_response(kind | special | template)

    return routes


def _spans(text: str, encoding: _Encoding) -> Iterator[Json]:
    for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
        yield {"id": token, "text": text[start:stop], "start": start, "stop": stop}
