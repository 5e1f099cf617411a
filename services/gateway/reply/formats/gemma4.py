"""Gemma 4: arguments like JSON, with bare keys and a token for the quote."""

from baton.services.gateway.reply.formats.base import Layout, Literals, ReasoningFormat, ToolFormat

FORMATS = [
    ToolFormat(
        name="gemma4",
        template_hint=r"<tool_call\|>",
        priority=1,
        layouts=(
            Layout(
                call="<|tool_call>call:{name}{arguments}<tool_call|>",
                syntax=Literals(quote='<|"|>'),
            ),
        ),
    ),
    ReasoningFormat(
        name="gemma4",
        template_hint=r"<channel\|>",
        priority=1,
        start="<|channel>thought",
        end="<channel|>",
    ),
]
