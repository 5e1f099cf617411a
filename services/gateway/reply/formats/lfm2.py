"""LFM2: a list of Python calls between two tokens."""

from baton.services.gateway.reply.formats.base import PYTHON, Layout, ToolFormat

FORMATS = [
    ToolFormat(
        name="lfm2",
        template_hint=r"<\|tool_(call|list)_start\|>",
        token_hint="<|tool_call_start|>",
        layouts=(
            Layout(
                opening="<|tool_call_start|>[",
                call="{name}{arguments}",
                separator=", ",
                closing="]<|tool_call_end|>",
                syntax=PYTHON,
            ),
        ),
    )
]
