"""Phi-4-mini: a JSON list, after `functools` if the prompt asks for that, as vLLM's does."""

from baton.services.gateway.reply.formats.base import Layout, ToolFormat

FORMATS = [
    ToolFormat(
        name="phi4_mini_json",
        template_hint=r"<\|/tool\|>|functools\[",
        token_hint="<|/tool_call|>",
        priority=1,
        layouts=(
            Layout(
                opening="<|tool_call|>[", call="{object}", separator=", ", closing="]<|/tool_call|>"
            ),
            Layout(opening="functools[", call="{object}", separator=", ", closing="]"),
            Layout(opening="[", call="{object}", separator=", ", closing="]", is_bare=True),
        ),
    )
]
