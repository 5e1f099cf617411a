"""Granite 3. Its reasoning is marked by sentences in 3.2, and by tags in 3.3."""

from baton.services.gateway.reply.formats.base import Layout, ReasoningFormat, ToolFormat

FORMATS = [
    ToolFormat(
        name="granite",
        template_hint=r"<\|tool_call\|>",
        token_hint="<|tool_call|>",
        layouts=(
            Layout(opening="<|tool_call|>[", call="{object}", separator=", ", closing="]"),
            Layout(opening="<tool_call>[", call="{object}", separator=", ", closing="]"),
            Layout(opening="[", call="{object}", separator=", ", closing="]", is_bare=True),
        ),
    ),
    ReasoningFormat(
        name="granite",
        template_hint="Here is my thought process:",
        start="Here is my thought process:",
        end="Here is my response:",
    ),
    ReasoningFormat(
        name="granite33",
        template_hint="<response></response>",
        priority=1,
        start="<think>",
        end="</think>",
        answer_start="<response>",
        answer_end="</response>",
    ),
]
