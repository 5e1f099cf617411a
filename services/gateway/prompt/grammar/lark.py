"""Writes a reply's grammar in llguidance's Lark: reasoning, then the output or tool calls.

It allows every layout that the parser reads, and nothing that the parser would read differently.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from baton.services.gateway.errors import bad_field
from baton.services.gateway.prompt.grammar.arguments import ArgumentRules
from baton.services.gateway.prompt.grammar.rules import (
    SPACE,
    GrammarError,
    Part,
    Rules,
    either,
    json_grammar,
    quote,
)
from baton.services.gateway.reply.config import ParserConfig
from baton.services.gateway.reply.formats import harmony
from baton.services.gateway.reply.formats.base import Layout, Literals, Tags
from baton.services.gateway.request import Chat, OutputConstraint

_ID = "/[A-Za-z0-9]{1,9}/"


def grammar_parts(
    constraint: OutputConstraint | None,
    chat: Chat | None,
    config: ParserConfig,
    token_id: Callable[[str], int | None],
) -> list[Part]:
    """The parts of a reply's grammar, or none if the reply is unconstrained.

    `token_id` gives the id of a marker that is one added token, and None for any other.
    """
    if not (constraint or config.enforced):
        return []
    rules, must_call = Rules(token_id), chat is not None and chat.must_call
    reply = _Reply(rules, config, chat.strict_tools if chat else (), must_call)
    answer, name = None, "tools"
    try:
        if constraint and not must_call:
            name, source = constraint.field, constraint.source
            if constraint.kind == "json":
                source = json_grammar(source, constraint.whitespace)
            answer, name = rules.part(constraint.kind, source), "tools"
        return rules.parts(
            reply.in_channels(answer) if config.has_channels else reply.start(answer)
        )
    except GrammarError as error:
        raise bad_field(name, str(error)) from None
    except RecursionError:
        raise bad_field(name, "it is too deep to compile") from None


@dataclass
class _Reply:
    """Writes the rules for one request. Where `answer` is None, the answer is free text."""

    rules: Rules
    config: ParserConfig
    strict_tools: Collection[str]
    must_call: bool
    _has_answer: bool = False
    _by_syntax: dict[Literals | Tags, dict[str, str]] = field(default_factory=dict)

    def start(self, answer: str | None) -> str:
        rules, config = self.rules, self.config
        self._has_answer = answer is not None
        if answer or self.must_call:
            calls = [f"{SPACE} {self._calls(layout)}" for layout in self._layouts]
            reply = either([answer, *calls] if answer else calls)
        else:
            reply = self._text_or_calls()
        if not (reasoning := config.reasoning_format):
            return reply
        thought = rf"{rules.through(rules.without(reasoning.end), reasoning.end)} /\n{{1,2}}/?"
        if not config.starts_in_reasoning:
            start = rf'"\n"? {rules.marker(reasoning.start)}'
            if rules.marker(reasoning.start) == quote(reasoning.start):
                start = rules.lexeme(start)  # or the line break would be taken for free text
            thought = f"({start} {thought})?"
        return f"{thought} {reply}"

    def in_channels(self, answer: str | None) -> str:
        """Harmony: any thoughts, and then a final message or one call."""
        rules, config = self.rules, self.config
        text = rules.without(*harmony.ENDS)
        if config.starts_in_answer and not self.must_call:
            return answer or text
        rest = f"{rules.through(text, harmony.ENDS[0])} {rules.phrase('<|start|>assistant')}"
        replies = [self._calls(layout) for layout in self._layouts]
        if replies and not (answer or self.must_call):
            preamble = f"{rules.phrase('<|channel|>commentary<|message|>')} {rest}"
            replies = [f"({preamble})? {either(replies)}"]
        if not self.must_call:
            headers = (
                "<|channel|>final<|message|>",
                "<|channel|>final <|constrain|>json<|message|>",
            )
            replies.append(f"{either(map(rules.phrase, headers))} {answer or text}")
        thoughts = f"({rules.phrase(harmony.REASONING.start)} {rest})*"
        in_body = config.starts_in_reasoning or config.starts_in_answer
        return f"{rest if in_body else ''} {thoughts} {either(replies)}"

    @property
    def _layouts(self) -> tuple[Layout, ...]:
        tool_format = self.config.tool_format
        return tool_format.layouts if tool_format and self.config.tools else ()

    def _text_or_calls(self) -> str:
        """Matches free text, in which whatever the parser would take for a call must be valid."""
        rules, config = self.rules, self.config
        assert config.tool_format is not None
        bare = [layout for layout in self._layouts if layout.is_bare]
        starts = [(layout.opening + layout.call)[0] for layout in bare]
        if config.reasoning_format and not config.starts_in_reasoning:
            starts.append(config.reasoning_format.start)
        text = rules.not_starting(rules.without(*config.tool_format.triggers), starts)
        replies = [text, *(f"{SPACE} {self._calls(layout)}" for layout in bare)]
        for layout in self._layouts:
            if not layout.is_bare:
                replies.append(self._calls(layout, rules.through(text, layout.trigger)))
        return either(replies)

    def _calls(self, layout: Layout, lead: str = "") -> str:
        """Matches a reply's calls. `lead`, if given, matches up to and including the trigger."""
        rules, trigger = self.rules, layout.trigger
        before, _, after = (layout.opening or layout.call).partition(trigger or "\0")
        first = "" if layout.is_bare else f"{rules.phrase(before)} {rules.word(trigger)}"
        separator = rules.phrase(layout.separator)
        if layout.is_list:
            opening = rules.phrase(layout.opening if layout.is_bare else after)
            call = self._call(layout, layout.call)
        else:
            opening, call, separator = "", self._call(layout, after), f"{separator} {first}"
        is_single = self.config.has_channels or not self.config.parallel_calls
        more = "" if is_single else f"({separator} {call})*"
        return f"{lead or first} {opening} {call} {more} {rules.phrase(layout.closing)}"

    def _call(self, layout: Layout, text: str) -> str:
        """Matches `text`, which is one call or its end, for any of the tools."""
        rules = self.rules
        if layout.is_bare and text == "{object}" and self._has_answer:
            # The call begins as the answer may, and llguidance can follow both only as schemas.
            key = layout.arguments_key
            return either(self._tool(name).as_object(name, key) for name in self.config.tools)
        arguments = self._arguments(layout.syntax, layout.tail[0] if layout.tail else "")
        if "{object}" in text:
            key = r'"," " " ("\"arguments\"" | "\"parameters\"") ":" " "'
            each = either(f"{quote(quote(name))} {key} {rule}" for name, rule in arguments.items())
            call_id = rf'("," " " "\"id\"" ":" " " "\"" {_ID} "\"")?'
            whole = rules.rule(rf'"{{" "\"name\"" ":" " " {rules.rule(each)} {call_id} "}}"')
            return rules.rule(rules.phrase(text, {"{object}": whole}))
        before, _, rest = text.partition("{name}")
        between, _, after = rest.partition("{arguments}")
        middle = rules.phrase(between, {"{id}": _ID})
        middle = middle and rules.rule(middle)
        each = either(f"{quote(name)} {middle} {rule}" for name, rule in arguments.items())
        return rules.rule(
            f"{rules.phrase(before, {'{id}': _ID})} {rules.rule(each)} {rules.phrase(after)}"
        )

    def _arguments(self, syntax: Literals | Tags, follower: str) -> dict[str, str]:
        """For each tool, an expression for its arguments. Layouts of one syntax share them."""
        if syntax not in self._by_syntax:
            tools = self.config.tools
            self._by_syntax[syntax] = {n: self._tool(n).arguments(syntax, follower) for n in tools}
        return self._by_syntax[syntax]

    def _tool(self, name: str) -> ArgumentRules:
        return ArgumentRules(self.rules, self.config.tools[name], name in self.strict_tools)
