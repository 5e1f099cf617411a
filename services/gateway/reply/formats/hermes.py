"""Hermes, Qwen 2.5 and 3, Granite 4 and SmolLM3: a JSON object in each `<tool_call>`."""

from baton.services.gateway.reply.formats.base import Layout, ToolFormat

FORMATS = [
    ToolFormat(
        name="hermes",
        aliases=("granite4",),
        template_hint="<tool_call>",
        token_hint="<tool_call>",
        layouts=(
            Layout(call="<tool_call>\n{object}\n</tool_call>", separator="\n"),
            Layout(
                opening="<tool_call>\n[", call="{object}", separator=", ", closing="]\n</tool_call>"
            ),
        ),
    )
]
