"""Mistral: a JSON list up to its tokenizer's version 7, and from 11 on a name for each call."""

from baton.services.gateway.reply.formats.base import Layout, ReasoningFormat, ToolFormat

FORMATS = [
    ToolFormat(
        name="mistral",
        template_hint=r"\[TOOL_CALLS\]",
        token_hint="[TOOL_CALLS]",
        layouts=(
            Layout(opening="[TOOL_CALLS] [", call="{object}", separator=", ", closing="]"),
            Layout(call="[TOOL_CALLS]{name}[ARGS]{arguments}"),
            Layout(call="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}"),
        ),
    ),
    ReasoningFormat(
        name="mistral",
        template_hint=r"\[/THINK\]",
        token_hint="[/THINK]",
        priority=1,
        start="[THINK]",
        end="[/THINK]",
    ),
]
