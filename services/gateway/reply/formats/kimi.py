"""Kimi K2: a call's id, `functions.f:0`, holds its name."""

from baton.services.gateway.reply.formats.base import Layout, ToolFormat

_CALL = "<|tool_call_begin|>%s{name}:{id}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"

FORMATS = [
    ToolFormat(
        name="kimi_k2",
        template_hint=r"<\|tool_calls_section_begin\|>",
        priority=1,
        layouts=tuple(
            Layout(
                opening="<|tool_calls_section_begin|>",
                call=_CALL % prefix,
                closing="<|tool_calls_section_end|>",
            )
            for prefix in ("functions.", "")
        ),
    )
]
