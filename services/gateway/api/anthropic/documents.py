"""Turns the PDFs of a Messages request into documents of text."""

import asyncio
from collections.abc import Iterator

from baton.services.gateway.api.anthropic.conversation import (
    UNREADABLE,
    Conversation,
    ResultBlock,
    Source,
)
from baton.services.gateway.errors import ApiError, bad_field
from baton.services.gateway.http.bodies import MAX_BODY_BYTES
from baton.services.gateway.prompt.pdf import PdfReader

MAX_PDFS = 100
WAIT_SECONDS = 60  # for all of a request's


def find_pdfs(body: Conversation) -> list[tuple[ResultBlock, str]]:
    """Each block that holds a PDF, also inside a tool's result, with the file in base64."""

    def blocks() -> Iterator[ResultBlock]:
        for turn in body.messages:
            for block in () if isinstance(turn.content, str) else turn.content:
                yield block
                yield from block.content if isinstance(block.content, list) else ()

    found = [
        (block, source.data)
        for block in blocks()
        if block.type == "document"
        and isinstance(source := block.source, Source)
        and source.type == "base64"
    ]
    if len(found) > MAX_PDFS:
        raise bad_field("messages", f"may hold {MAX_PDFS} PDFs at most")
    return found


async def read_pdfs(pdfs: list[tuple[ResultBlock, str]], reader: PdfReader) -> int:
    """Gives each block its text, or the reason why it has none. Returns the length of all."""
    length = 0
    try:
        async with asyncio.timeout(WAIT_SECONDS):
            for block, encoded in pdfs:
                text, problem = await reader.read(encoded)
                block.source = Source(UNREADABLE, problem) if problem else Source("text", text)
                if (length := length + len(text)) > MAX_BODY_BYTES:
                    problem = f"their PDFs may have {MAX_BODY_BYTES} characters at most"
                    raise bad_field("messages", problem)
    except TimeoutError:
        raise ApiError(429, "Too many PDFs are waiting to be read.") from None
    return length
