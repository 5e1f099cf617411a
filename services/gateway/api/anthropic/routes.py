"""The Messages routes, and how their bodies become a `TextRequest`."""

from functools import partial

from fastapi import APIRouter, Request, Response
from msgspec import Struct, structs

from baton.services.gateway.api.anthropic.cache_control import CacheControls
from baton.services.gateway.api.anthropic.conversation import Conversation, read_chat
from baton.services.gateway.api.anthropic.documents import find_pdfs, read_pdfs
from baton.services.gateway.api.anthropic.output import (
    EVENTS,
    ErrorResponse,
    Message,
    MessageFormatter,
    TokenCount,
)
from baton.services.gateway.api.schema_page import error_docs, request_docs
from baton.services.gateway.api.streaming import GenerationResponse
from baton.services.gateway.api.structured_outputs import single_constraint
from baton.services.gateway.api.unsupported import Unsupported, refuse_unhandled, refuse_unsupported
from baton.services.gateway.http.bodies import BODY_SIZE, INLINE_BODY_BYTES, convert, read_body
from baton.services.gateway.http.responses import json_response
from baton.services.gateway.offload import offload
from baton.services.gateway.pipeline import Pipeline
from baton.services.gateway.prompt.pdf import PdfReader
from baton.services.gateway.request import (
    Chat,
    Json,
    ModelDefaults,
    Positive,
    Sampling,
    ServingOptions,
    Stops,
    TextRequest,
)

_UNSUPPORTED: Unsupported = {"container": (), "mcp_servers": ([],)}


class Options(Struct, kw_only=True):
    max_tokens: Positive
    stop_sequences: Stops = []
    stream: bool = False


_FIELDS = (Conversation, Options, ModelDefaults, ServingOptions)


def anthropic_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(tags=["Anthropic"], responses=error_docs(ErrorResponse))
    pdf_reader = PdfReader()

    def read(fields: Json) -> Conversation:
        refuse_unsupported(fields, _UNSUPPORTED)
        body = convert(fields, Conversation)
        pipeline.adapter_for(body.model)
        return body

    async def chat_of(request: Request, body: Conversation) -> Chat:
        size = request.scope[BODY_SIZE] + await read_pdfs(find_pdfs(body), pdf_reader)
        if size <= INLINE_BODY_BYTES:
            return read_chat(body)
        return await offload(partial(read_chat, body), size)

    def parse(fields: Json) -> tuple[TextRequest, Conversation, bool]:
        """Returns the request without its prompt, the conversation, and whether to stream."""
        refuse_unhandled(fields, _FIELDS)
        options, chosen = convert(fields, Options), convert(fields, ModelDefaults)
        body = read(fields)
        formats = {
            "output_config.format": body.output_config.format,
            "output_format": body.output_format,
        }
        request = TextRequest(
            model=body.model,
            prompts=[],
            prompt_field="messages",
            sampling=Sampling(stop=options.stop_sequences, **structs.asdict(chosen)),
            serving=convert(fields, ServingOptions),
            cache_seconds=convert(fields, CacheControls).seconds,
            constraint=single_constraint(
                *(each.constraint(name) for name, each in formats.items() if each)
            ),
            max_tokens=options.max_tokens,
            clips_max_tokens=True,  # Claude Code asks for 32,000, whatever the context
        )
        return request, body, options.stream

    @routes.post("/v1/messages", **request_docs(_FIELDS, answer=Message, events=EVENTS))
    async def messages(request: Request) -> Response:
        parsed, body, stream = await read_body(request, parse)
        parsed.prompts = [await chat_of(request, body)]
        run = await pipeline.prepare(parsed)
        return GenerationResponse(run, MessageFormatter(run), stream=stream)

    @routes.post("/v1/messages/count_tokens", **request_docs(Conversation, answer=TokenCount))
    async def count_tokens(request: Request) -> Response:
        chat = await chat_of(request, await read_body(request, read))
        _, encoding = await pipeline.tokenize("messages", chat)
        return json_response(TokenCount(len(encoding)))

    return routes
