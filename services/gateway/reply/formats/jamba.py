"""Jamba 1.5 to 1.7: a JSON list in `<tool_calls>`."""

from baton.services.gateway.reply.formats.base import Layout, ToolFormat

FORMATS = [
    ToolFormat(
        name="jamba",
        template_hint="<tool_calls>",
        token_hint="<tool_calls>",
        priority=-1,
        layouts=(
            Layout(
                opening="<tool_calls>[\n    ",
                call="{object}",
                separator=",\n    ",
                closing="\n]</tool_calls>",
            ),
        ),
    )
]
