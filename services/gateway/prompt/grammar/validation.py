"""Holds finished answers and calls to their schemas, where a grammar alone may not have."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from baton.services.gateway.errors import ApiError, bad_field
from baton.services.gateway.prompt.grammar.compiler import GrammarCompiler
from baton.services.gateway.reply.config import ParserConfig
from baton.services.gateway.reply.parser import ReplyParser
from baton.services.gateway.request import Chat, Delta, Json, TextRequest


@dataclass
class ReplyValidator:
    """Reads one request's deltas before its client does."""

    _grammars: GrammarCompiler
    _config: ParserConfig
    _salt: str
    _answer: Json | None
    _tools: Mapping[str, Json]
    _parsers: dict[int, ReplyParser] = field(default_factory=dict)  # by choice
    _checked: set[str] = field(default_factory=set)  # ids of calls

    @classmethod
    async def for_request(
        cls, request: TextRequest, config: ParserConfig, grammars: GrammarCompiler, is_exact: bool
    ) -> Self | None:
        """The validator for a request, or None if there is nothing to check.

        Raises a 400 for a schema that nothing could enforce. `is_exact` is the compiler's verdict.
        Calls are checked whatever it says, because it knows only their JSON, and a format may write
        arguments in a syntax of its own.
        """
        chat = request.prompts[0] if isinstance(request.prompts[0], Chat) else Chat(messages=[])
        constraint, salt = request.constraint, request.serving.cache_salt
        strict = {name: each for name, each in config.tools.items() if name in chat.strict_tools}
        needed, answer = [("tools", list(strict.values()))], None
        if constraint and constraint.kind == "json" and not (is_exact or chat.must_call):
            answer = constraint.source
            needed.append((constraint.field, [answer]))
        for name, schemas in () if is_exact else needed:
            trials = [(schema, None) for schema in schemas]
            if trials and (error := (await grammars.check(trials, salt)).error):
                raise bad_field(name, f"the schema is not valid: {error[:500]}")
        tools = config.tools if chat.must_call else strict
        return cls(grammars, config, salt, answer, tools) if answer or tools else None

    async def check(self, deltas: list[Delta]) -> None:
        """Raises a 422 if `deltas` end a value that breaks its schema.

        They must not be sent then: a client may run a call as soon as it has ended.
        """
        for delta in deltas:
            if (parser := self._parsers.get(delta.choice)) is None:
                parser = self._parsers[delta.choice] = ReplyParser(self._config)
            parser.push(delta.text, delta.finish)
            for call in parser.calls:
                if call.complete and call.call_id not in self._checked:
                    self._checked.add(call.call_id)
                    if schema := self._tools.get(call.name):
                        await self._check(f"call of {call.name!r}", schema, call.text)
            if self._answer and delta.finish == "stop" and not parser.calls:
                text = "".join(block.text for block in parser.blocks if block.kind == "text")
                await self._check("answer", self._answer, text)

    async def _check(self, what: str, schema: Json, text: str) -> None:
        # Any other `error` is that of a malformed schema, which its grammar enforces as far as the
        # request asked for.
        verdict = await self._grammars.check([(schema, text)], self._salt)
        if problem := verdict.violation or (verdict.error if verdict.crashed else ""):
            message = f"The model's {what} does not pass its schema: {problem}"
            raise ApiError(422, message, code="schema_violation")
