"""Reads a reply in harmony, gpt-oss's format: messages whose headers say what they hold."""

import re
from dataclasses import dataclass
from functools import partial

from baton.services.gateway.reply.blocks import BlockWriter, Kind
from baton.services.gateway.reply.calls.reader import CallReader
from baton.services.gateway.reply.config import ParserConfig
from baton.services.gateway.reply.formats.harmony import CHANNEL, ENDS, MESSAGE, START
from baton.services.gateway.reply.scanner import Scanner, Steps, discard

_RECIPIENT = re.compile(r"to=(?!assistant\b)([^\s<]+)")
_HEADER_START = re.compile(r"\s*(?:<\|start\|>(?:assistant)?)?\s*(?:<\|channel\|>\w*)?\s*")


@dataclass
class ChannelReader:
    """Writes the analysis channel as reasoning, messages to a tool as calls, and others as text."""

    config: ParserConfig
    scanner: Scanner
    writer: BlockWriter
    calls: CallReader

    def read(self) -> Steps[int]:
        """Reads the whole reply, and returns the offset at which its last reasoning ends."""
        scanner, writer, config = self.scanner, self.writer, self.config
        kind: Kind = "reasoning" if config.starts_in_reasoning else "text"
        in_body, reasoning_end = config.starts_in_reasoning or config.starts_in_answer, 0
        # The prompt has written the first header's role, so that one may go on with a recipient.
        has_header = not in_body and (yield from scanner.peek(START, CHANNEL, "to="))
        while True:
            if has_header:
                kind = yield from self._header()
            end = yield from scanner.pass_until(ENDS, partial(writer.write, kind))
            if kind == "reasoning":
                reasoning_end = scanner.offset
            if not end:
                writer.write_now(kind)
                return reasoning_end
            if (yield from scanner.at_end()):
                return reasoning_end
            if not (has_header := (yield from scanner.peek(START, CHANNEL))):
                writer.write(kind, end)  # the message only named the marker

    def _header(self) -> Steps[Kind]:
        """Reads a header, and any call that it announces. Returns the kind of the text after it."""
        scanner, writer = self.scanner, self.writer
        start = scanner.offset
        has_body = yield from scanner.pass_until((MESSAGE,), discard)
        header = scanner.since(start)
        writer.take_space()
        recipient = _RECIPIENT.search(header)
        is_analysis = has_body and not recipient and f"{CHANNEL}analysis" in header
        kind: Kind = "reasoning" if is_analysis else "text"
        if writer.blocks and writer.blocks[-1].kind == kind:
            writer.write(kind, "\n")
        if not has_body:
            if not self.calls.is_cut_off:
                writer.write(kind, _HEADER_START.sub("", header, count=1))
            writer.take_space()
        elif recipient:
            name = recipient[1].removeprefix("functions.")
            if rest := (yield from self.calls.read_arguments(name, start)):
                writer.write(kind, rest)
            else:
                yield from scanner.skip_space()
        return kind
