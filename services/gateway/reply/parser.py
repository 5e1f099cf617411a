"""Splits what a model writes into reasoning, text and tool calls."""

from functools import partial

from baton.proto.control import FinishReason
from baton.services.gateway.reply.blocks import Block, BlockWriter
from baton.services.gateway.reply.calls.reader import Call, CallReader
from baton.services.gateway.reply.channels import ChannelReader
from baton.services.gateway.reply.config import ParserConfig
from baton.services.gateway.reply.formats.base import ReasoningFormat
from baton.services.gateway.reply.scanner import Scanner, Send, Steps


class ReplyParser:
    """Parses one choice incrementally. The blocks do not depend on how the text is cut up.

    The one exception is a long call that breaks after an update has shown its start. That block
    stays, and is never complete. Parsers with one `seed` give their calls the same ids.
    """

    def __init__(self, config: ParserConfig, seed: str = "") -> None:
        self._config = config
        self._scanner = Scanner()
        self._writer = BlockWriter(include_reasoning=config.include_reasoning, seed=seed)
        self._reader = CallReader(config, self._scanner, self._writer)
        self._triggers = config.tool_format.triggers if config.tool_format else ()
        self.blocks, self.calls = self._writer.blocks, self._writer.calls
        self.reasoning_characters = 0  # the length of the reasoning, with its markers
        self._steps = self._channels() if config.has_channels else self._reply()

    @property
    def has_complete_call(self) -> bool:
        """True once there is a call that a client can run."""
        return any(call.complete for call in self.calls)

    def push(self, piece: str, finish: FinishReason | None = None) -> list[tuple[Block, str]]:
        """Adds text, and returns the blocks that have grown, each with its new text."""
        self._scanner.feed(piece)
        if finish:
            self._scanner.ended, self._reader.is_cut_off = True, finish != "stop"
        next(self._steps, None)
        return self._writer.take_updates()

    def _channels(self) -> Steps[None]:
        channels = ChannelReader(self._config, self._scanner, self._writer, self._reader)
        self.reasoning_characters = yield from channels.read()

    def _reply(self) -> Steps[None]:
        scanner, reasoning = self._scanner, self._config.reasoning_format
        closers: tuple[str, ...] = ()
        if reasoning and (
            (yield from scanner.accept(reasoning.start)) or self._config.starts_in_reasoning
        ):
            yield from self._thought(reasoning)
            if reasoning.answer_start and (yield from scanner.accept(reasoning.answer_start)):
                closers = (reasoning.answer_end,)
            yield from scanner.skip_space()
        yield from self._answer(closers)

    def _answer(self, closers: tuple[str, ...]) -> Steps[None]:
        scanner, writer, words = self._scanner, self._writer, (*self._triggers, *closers)
        write = partial(writer.write if words else writer.write_now, "text")
        found = ""  # layouts without a marker count only at the start
        while True:
            if found not in closers:
                calls, rest = yield from self._reader.read(found)
                write(rest)
                if calls and not rest:
                    yield from scanner.skip_space()
            if not (found := (yield from scanner.pass_until(words, write))):
                writer.write_now("text")
                return

    def _thought(self, reasoning: ReasoningFormat) -> Steps[None]:
        """Reads the reasoning and its end marker."""
        scanner, writer = self._scanner, self._writer
        yield from scanner.skip_space()
        start, calls = scanner.offset, list[Call]()
        send: Send = partial(writer.write, "reasoning")
        # Calls are sought in a scanner of their own, so that none can swallow the end marker.
        inner = Scanner()
        steps = self._trailing_calls(inner, calls)

        def feed(text: str) -> None:
            inner.feed(text)
            next(steps, None)

        is_closed = yield from self._pass_thought(reasoning.end, feed if self._triggers else send)
        self.reasoning_characters, inner.ended = scanner.offset, True
        feed("")
        if calls and not is_closed and not self._reader.is_cut_off:
            self.reasoning_characters = start + inner.offset
            for call in calls:
                self._reader.deliver(call)
            return
        yield from inner.pass_until((), send)
        if is_closed:
            writer.take_space()
        writer.write_now("reasoning")

    def _pass_thought(self, end: str, send: Send) -> Steps[bool]:
        """Sends the text before `end`, which does not count in backticks. False if none comes."""
        quoted = f"`{end}`"
        words = (end,) if self._config.enforced else (end, quoted)
        while (found := (yield from self._scanner.pass_until(words, send))) == quoted:
            if (yield from self._scanner.ahead(1)) == "`":  # the answer opens with a code fence
                send("`")
                self._scanner.seek(self._scanner.offset - 1)
                break
            send(quoted)
        return bool(found)

    def _trailing_calls(self, scanner: Scanner, calls: list[Call]) -> Steps[None]:
        """Writes a thought, except for any calls that end it: those go to `calls`, left unread.

        They are meant if the model then stops without closing the thought. Others are drafts.
        """
        reader = CallReader(self._config, scanner, None)
        write = partial(self._writer.write, "reasoning")
        while trigger := (yield from scanner.pass_until(self._triggers, write)):
            start, rest = scanner.offset - len(trigger), ""
            while trigger:
                more, rest = yield from reader.read(trigger)
                calls += more
                trigger = "" if rest else (yield from scanner.accept(*self._triggers))
            if not rest and (yield from scanner.at_end()):
                scanner.seek(start)
                return
            calls.clear()
            write(scanner.since(start))
