"""MiniMax M2: an `<invoke>` for each call."""

from baton.services.gateway.reply.formats.base import Layout, Tags, ToolFormat

FORMATS = [
    ToolFormat(
        name="minimax_m2",
        template_hint="<minimax:tool_call>",
        priority=1,
        layouts=(
            Layout(
                opening="<minimax:tool_call>\n",
                call='<invoke name="{name}">\n{arguments}</invoke>\n',
                closing="</minimax:tool_call>",
                syntax=Tags('<parameter name="{key}">{value}</parameter>\n'),
            ),
        ),
    )
]
