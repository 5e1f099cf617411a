"""The tokenizer's own routes, in vLLM's form and in TGI's."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct
from tokenizers import Encoding

from baton.proto.sampling import TokenId
from baton.services.gateway import schemas
from baton.services.gateway.bodies import convert, json_response, read_fields
from baton.services.gateway.errors import bad_field
from baton.services.gateway.openai.chat import ChatFields, read_chat
from baton.services.gateway.openapi import gives, takes
from baton.services.gateway.pipeline import MAX_TOKENIZED_CHARACTERS, Pipeline
from baton.services.gateway.request import Json


class Text(Struct):
    prompt: str


class TgiText(Struct):
    inputs: str


class Options(Struct):
    model: str = ""
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Tokens(Struct):
    tokens: Annotated[list[TokenId], Meta(max_length=MAX_TOKENIZED_CHARACTERS)]
    model: str = ""


def tokenizer_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(tags=["Tokenizer"])
    tokenizer = pipeline.tokenizer

    async def encode(fields: Json) -> tuple[str, Encoding]:
        options = convert(fields, Options)
        pipeline.adapter_for(options.model)
        special = options.add_special_tokens
        if "messages" in fields:
            return await pipeline.tokenize("messages", read_chat(fields), special)
        if "inputs" in fields:
            return await pipeline.tokenize("inputs", convert(fields, TgiText).inputs, special)
        return await pipeline.tokenize("prompt", convert(fields, Text).prompt, special)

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
        fields = await read_fields(request)
        text, encoding = await encode(fields)
        if "inputs" in fields:
            return json_response(await asyncio.to_thread(_spans, text, encoding))
        return json_response(
            {
                "count": len(encoding),
                "max_model_len": pipeline.max_model_len,
                "tokens": encoding.ids,
                "token_strs": encoding.tokens if fields.get("return_token_strs") else None,
            }
        )

    @routes.post("/chat_tokenize", **takes((ChatFields, Options), answer=schemas.TokenizedChat))
    async def chat_tokenize(request: Request) -> Response:
        text, encoding = await encode({"messages": []} | await read_fields(request))
        spans = await asyncio.to_thread(_spans, text, encoding)
        return json_response({"tokenize_response": spans, "templated_text": text})

    @routes.post("/detokenize", **takes(Tokens, answer=schemas.Detokenized))
    async def detokenize(request: Request) -> Response:
        body = convert(await read_fields(request), Tokens)
        pipeline.adapter_for(body.model)
        if body.tokens and tokenizer.backend.id_to_token(largest := max(body.tokens)) is None:
            raise bad_field("tokens", f"the tokenizer has no token {largest}")
        # Only the batch methods release the GIL.
        (text,) = await asyncio.to_thread(tokenizer.backend.decode_batch, [body.tokens], False)
        return json_response({"prompt": text})

    @routes.get("/tokenizer_info", **gives(schemas.TokenizerInfo))
    async def tokenizer_info() -> Response:
        kind = {"tokenizer_class": type(tokenizer.pretrained).__name__}
        template = {"chat_template": pipeline.template.source or None}
        special = {"eos_token": None, **tokenizer.pretrained.special_tokens_map}
        return json_response(kind | special | template)

    return routes


def _spans(text: str, encoding: Encoding) -> list[Json]:
    return [
        {"id": token, "text": text[start:stop], "start": start, "stop": stop}
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
    ]
