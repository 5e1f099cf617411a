"""The routes that tokenize and detokenize, in vLLM's form and in TGI's."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct, structs
from tokenizers import Encoding

from baton.proto.sampling import TokenId
from baton.services.gateway.api.openai.chat import ChatFields, read_chat
from baton.services.gateway.api.schema_page import request_docs, response_docs
from baton.services.gateway.errors import bad_field
from baton.services.gateway.http.bodies import MAX_BODY_BYTES, convert, read_body
from baton.services.gateway.http.lazy_json import LazyArray
from baton.services.gateway.http.responses import json_response, long_json_response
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


class Tokenized(Struct):
    count: int
    max_model_len: int | None
    tokens: list[int]
    token_strs: list[str] | None


class TokenSpan(Struct):
    id: int
    text: str
    start: int
    stop: int


class TokenizedChat(Struct):
    tokenize_response: LazyArray[TokenSpan]
    templated_text: str


class Detokenized(Struct):
    prompt: str


class TokenizerInfo(Struct):
    """The tokenizer's other special tokens follow, each under its own name."""

    tokenizer_class: str
    eos_token: str | None
    chat_template: str | None


class _Query(NamedTuple):
    field: str
    source: str | Chat
    options: Options
    spans: bool  # True if the answer is to be in TGI's form


def tokenizer_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(tags=["Tokenizer"])
    tokenizer = pipeline.tokenizer

    def parse(fields: Json) -> _Query:
        options = convert(fields, Options)
        pipeline.adapter_for(options.model)
        if "messages" in fields:
            return _Query("messages", read_chat(fields), options, "inputs" in fields)
        if "inputs" in fields:
            return _Query("inputs", convert(fields, TgiText).inputs, options, True)
        return _Query("prompt", convert(fields, Text).prompt, options, False)

    async def encode(query: _Query) -> tuple[str, _Encoding]:
        return await pipeline.tokenize(query.field, query.source, query.options.add_special_tokens)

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
        **request_docs(
            (Text, Options),
            (ChatFields, Options),
            TgiText,
            answer=Tokenized | list[TokenSpan],
        ),
    )
    async def tokenize(request: Request) -> Response:
        query = await read_body(request, parse)
        text, encoding = await encode(query)
        if query.spans:
            return long_json_response(_spans(text, encoding))
        names = encoding.tokens if query.options.return_token_strs else None
        return json_response(Tokenized(len(encoding), pipeline.max_model_len, encoding.ids, names))

    @routes.post("/chat_tokenize", **request_docs((ChatFields, Options), answer=TokenizedChat))
    async def chat_tokenize(request: Request) -> Response:
        query = await read_body(request, lambda fields: parse({"messages": []} | fields))
        text, encoding = await encode(query)
        return long_json_response(TokenizedChat(_spans(text, encoding), text))

    @routes.post("/detokenize", **request_docs(Tokens, answer=Detokenized))
    async def detokenize(request: Request) -> Response:
        tokens = await read_body(request, parse_tokens)
        # Only the batch methods release the GIL.
        (text,) = await offload(
            lambda: tokenizer.backend.decode_batch([tokens], False), len(tokens)
        )
        return json_response(Detokenized(text))

    @routes.get("/tokenizer_info", **response_docs(TokenizerInfo))
    async def tokenizer_info() -> Response:
        special = tokenizer.pretrained.special_tokens_map
        name, template = type(tokenizer.pretrained).__name__, pipeline.template.source or None
        info = TokenizerInfo(name, special.get("eos_token"), template)
        return json_response(structs.asdict(info) | special)

    return routes


def _spans(text: str, encoding: _Encoding) -> Iterator[TokenSpan]:
    for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
        yield TokenSpan(token, text[start:stop], start, stop)
